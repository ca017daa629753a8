import json
from types import SimpleNamespace

from tests.cards import CARD
from tokenbus_common.protocol.output import OutputExtras, ToolCallDelta
from tokenbus_gateway.http.routes.openai.response_body import ResponseBody
from tokenbus_gateway.http.routes.openai.responses import ResponsesFormat
from tokenbus_gateway.output import OutputChunk, Usage


def test_one_token_may_close_a_call_and_begin_a_message():
    form = ResponsesFormat(ResponseBody(input="a"), SimpleNamespace(model=CARD))
    pieces = [
        OutputChunk(),
        OutputChunk("", [1], OutputExtras(reasoning="Hm")),
        OutputChunk(
            "",
            [2],
            OutputExtras(calls=[ToolCallDelta(index=0, id="1", name="add"), ToolCallDelta(index=0, arguments="{")]),
        ),
        OutputChunk(
            "Done", [3], OutputExtras(calls=[ToolCallDelta(index=0, arguments="}")]), "tool_calls", Usage(1, 3, 0)
        ),
    ]
    *_, last = [*(event for piece in pieces for event in form.events(0, piece)), *form.closing(None)]
    reasoning, call, message = json.loads(last.partition("data: ")[2])["response"]["output"]
    assert (reasoning["content"][0]["text"], call["arguments"], message["content"][0]["text"]) == ("Hm", "{}", "Done")
