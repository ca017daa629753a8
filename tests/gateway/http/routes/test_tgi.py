"""TGI's routes, through Hugging Face's client."""

import json

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from tests.gateway.http.routes.examples import CHAT
from tests.gateway.http.serving import in_event_loop, serve


@pytest.fixture
def client(real_server):
    return InferenceClient(real_server.url)


def test_details_have_the_prefill_the_top_tokens_and_the_finish_reason(client):
    reply = client.text_generation("1, 2, 3,", stop=["5"], details=True, decoder_input_details=True, top_n_tokens=2)
    assert reply.generated_text == " 4, 5"
    assert reply.details.finish_reason == "stop_sequence"
    assert "".join(token.text for token in reply.details.prefill) == "1, 2, 3,"
    assert len(reply.details.top_tokens[0]) == 2


def test_a_stream_under_a_grammar_ends_with_the_eos_token(client):
    *_, last = client.text_generation("a", grammar={"type": "regex", "value": "yes|no"}, stream=True, details=True)
    assert last.generated_text in ("yes", "no")
    assert last.token.special
    assert last.details.finish_reason == "eos_token"


def test_the_client_can_chat(client):
    assert client.chat_completion(CHAT, max_tokens=1).usage.completion_tokens == 1


def test_an_unsupported_parameter_is_refused_by_name(client):
    with pytest.raises(ValidationError, match="typical_p"):
        client.text_generation("a", typical_p=0.5)


def test_the_full_text_begins_with_the_untruncated_input(real_server):
    body = {"inputs": "x 1, 2,", "parameters": {"max_new_tokens": 2, "return_full_text": True, "truncate": 5}}
    assert real_server.http.post("/generate", json=body).json() == {"generated_text": "x 1, 2, 3"}


def test_info_has_the_context_length(real_server):
    assert real_server.http.get("/info").json()["max_total_tokens"] == 8192


def test_generate_streams_when_the_body_asks_for_it(real_server):
    body = {"inputs": "1, 2,", "parameters": {"max_new_tokens": 2}, "stream": True}
    response = real_server.http.post("/generate", json=body)
    assert response.headers["content-type"].startswith("text/event-stream")
    events = [json.loads(event.removeprefix("data: ")) for event in response.text.strip().split("\n\n")]
    assert [event["generated_text"] for event in events] == [None, " 3"]


@in_event_loop
async def test_a_body_and_info_may_name_the_model():
    async with serve() as frontend:
        frontend.table.upstream.model = frontend.table.upstream.model.model_copy(update={"name": "base"})
        request, ignored = await frontend.converted("/generate", {"inputs": "a", "model": "first"})
        assert (request.model, ignored) == ("first", set())
        assert (await frontend.http.post("/generate", json={"inputs": "a", "model": "other"})).status_code == 404
        assert (await frontend.http.get("/info?model=base")).json()["model_id"] == "base"
        assert (await frontend.http.get("/info?model=other")).status_code == 404
