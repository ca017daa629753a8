import json
from types import SimpleNamespace

from tests.cards import CARD
from tokenbus_common.protocol.output import CallPart, Extra
from tokenbus_gateway.http.routes.openai.response_body import ResponseBody
from tokenbus_gateway.http.routes.openai.responses import ResponsesFormat
from tokenbus_gateway.output import Piece, Usage


def test_one_token_may_close_a_call_and_begin_a_message():
    form = ResponsesFormat(ResponseBody(input="a"), SimpleNamespace(model=CARD))
    pieces = [
        Piece(),
        Piece("", [1], Extra(reasoning="Hm")),
        Piece("", [2], Extra(calls=[CallPart(index=0, id="1", name="add"), CallPart(index=0, arguments="{")])),
        Piece("Done", [3], Extra(calls=[CallPart(index=0, arguments="}")]), "tool_calls", Usage(1, 3, 0)),
    ]
    *_, last = [*(event for piece in pieces for event in form.events(0, piece)), *form.closing(None)]
    reasoning, call, message = json.loads(last.partition("data: ")[2])["response"]["output"]
    assert (reasoning["content"][0]["text"], call["arguments"], message["content"][0]["text"]) == ("Hm", "{}", "Done")
