"""/v1/responses"""

import json
from types import SimpleNamespace

from tests.cards import CARD
from tests.servers import REAL_MODEL
from tokenbus_common.protocol.output import OutputExtras, ToolCallDelta
from tokenbus_gateway.http.routes.openai.responses import ResponsesFormatter
from tokenbus_gateway.http.routes.openai.responses_body import ResponsesBody
from tokenbus_gateway.output import OutputChunk, Usage


def test_one_token_may_close_a_call_and_begin_a_message():
    call_start = [ToolCallDelta(index=0, id="1", name="add"), ToolCallDelta(index=0, arguments="{")]
    call_end = [ToolCallDelta(index=0, arguments="}")]
    chunks = [
        OutputChunk(),
        OutputChunk("", [1], OutputExtras(reasoning="Hm")),
        OutputChunk("", [2], OutputExtras(calls=call_start)),
        OutputChunk("Done", [3], OutputExtras(calls=call_end), "tool_calls", Usage(1, 3, 0)),
    ]
    formatter = ResponsesFormatter(ResponsesBody(input="a"), SimpleNamespace(model=CARD))
    for chunk in chunks:
        list(formatter.chunk_events(0, chunk))
    (last_event,) = formatter.final_events(None)

    reasoning, call, message = json.loads(last_event.partition("data: ")[2])["response"]["output"]
    assert reasoning["content"][0]["text"] == "Hm"
    assert call["arguments"] == "{}"
    assert message["content"][0]["text"] == "Done"


def test_a_response_that_reaches_max_output_tokens_is_incomplete(openai_client):
    fields = {"model": REAL_MODEL, "input": "Tell a story.", "instructions": "Be long.", "max_output_tokens": 5}
    *events, last = openai_client.responses.create(**fields, temperature=0, stream=True)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert last.type == "response.incomplete"
    assert last.response.usage.output_tokens == 5
    assert last.response.output_text == openai_client.responses.create(**fields, temperature=0).output_text
