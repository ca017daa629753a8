"""/v1/responses"""

import json
from types import SimpleNamespace

import pytest

from tests.gateway.http.serving import in_event_loop, serve
from tests.model_info import MODEL_INFO
from tests.servers import REAL_MODEL
from tokenbus_common.protocol.output import OutputExtras, PositionLogprobs, ToolCallDelta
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
    formatter = ResponsesFormatter(ResponsesBody(input="a"))
    formatter.request = SimpleNamespace(id="1", inputs=SimpleNamespace(model=None), model=MODEL_INFO)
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


def token_chunk(token, text="", **extras):
    logprobs = PositionLogprobs(token_ids=[1], token_bytes=[token.encode()], is_special=[False], logprobs=[-1])
    return OutputChunk(text, [1], OutputExtras(logprobs=[logprobs], **extras))


REASONING = [token_chunk("<think>"), token_chunk("Hm", reasoning="Hm"), token_chunk("</think>")]
# The parser holds "<" back, as it may begin a call.
MESSAGE = [token_chunk("<"), token_chunk("3", "<3"), token_chunk(" you", " you")]
CALL = [token_chunk("<tool_call>"), token_chunk("add", calls=[ToolCallDelta(index=0, id="1", name="add")])]


@pytest.mark.parametrize("chunks", [REASONING + MESSAGE, MESSAGE + CALL], ids=["reasoning", "call"])
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@in_event_loop
async def test_a_message_has_the_logprobs_of_its_own_tokens(chunks, stream):
    async with serve(finishes=False) as frontend:
        body = {"input": "a", "top_logprobs": 1, "stream": stream}
        last_chunk = OutputChunk("", [0], finish_reason="stop", usage=Usage(1, 1, 0))
        response = await frontend.answered_with("/v1/responses", body, [OutputChunk(), *chunks, last_chunk])

    reply = json.loads(response.text.rpartition("data: ")[2])["response"] if stream else response.json()
    ((part,),) = [item["content"] for item in reply["output"] if item["type"] == "message"]
    assert part["text"] == "<3 you"
    assert [entry["token"] for entry in part["logprobs"]] == ["<", "3", " you"]
