"""/v1/embeddings and the SDK's `embed`."""

import pytest
import torch
import transformers

from tests.gateway.http.serving import in_event_loop, serve
from tokenbus import Client, InvalidRequestError
from tokenbus_gateway.http.routes.openai.embeddings import EmbeddingBody
from tokenbus_gateway.output import OutputChunk, Usage

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat.", "Rain fell all day. " * 40, "A dog barks."] * 8


def test_an_embedding_is_the_normalized_mean_of_the_hidden_states(processes):
    server = processes.gateway("serve", MODEL, "--device", "cpu").ready()
    entries = server.http.post("/v1/embeddings", json={"input": TEXTS}).json()["data"]
    with Client(server.sdk) as client:
        sdk_embeddings = client.embed(TEXTS)
        (sdk_short,) = client.embed(TEXTS[:1], dimensions=8)
        with pytest.raises(InvalidRequestError, match="which are: document, query"):
            client.embed(TEXTS[:1], prompt_name="other")

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL)
    for text, entry, sdk_embedding in zip(TEXTS, entries, sdk_embeddings, strict=True):
        with torch.no_grad():
            mean = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        assert entry["embedding"] == pytest.approx((mean / mean.norm()).tolist(), abs=1e-4)
        assert sdk_embedding == pytest.approx(entry["embedding"], abs=1e-4)

    def embed(dimensions):
        return server.http.post("/v1/embeddings", json={"input": TEXTS[0], "dimensions": dimensions}).json()

    assert embed(385)["error"]["message"] == "dimensions: this model's embeddings have 384"
    whole = torch.tensor(sdk_embeddings[0])
    assert embed(384)["data"][0]["embedding"] == pytest.approx(whole.tolist(), abs=1e-4)
    assert embed(8)["data"][0]["embedding"] == pytest.approx((whole[:8] / whole[:8].norm()).tolist(), abs=1e-4)
    assert embed(8)["data"][0]["embedding"] == pytest.approx(sdk_short, abs=1e-4)

    assert "> 256 maximum" in server.http.post("/v1/embeddings", json={"input": "word " * 300}).text
    error = server.http.post("/v1/embeddings", json={"input": ["A cat.", "word " * 300]}).json()["error"]
    assert error["message"].endswith("> 256 maximum (input 1)")
    assert "embeddings, not text" in server.post("Hello").text
    assert server.http.post("/v1/embeddings", json={"input": "a", "prompt_name": "other"}).status_code == 400


@pytest.mark.parametrize(
    ("fields", "prompt_name"),
    [
        ({}, None),
        ({"input_type": "query"}, "query"),
        ({"input_type": "search_query"}, "query"),
        ({"input_type": "document"}, "document"),
        ({"input_type": "passage"}, "document"),
        ({"input_type": "search_document"}, "document"),
        ({"input_type": "query", "prompt_name": "topic"}, "topic"),
    ],
)
def test_an_input_type_chooses_a_prompt_unless_one_is_named(fields, prompt_name):
    (request,) = EmbeddingBody(input="a", **fields).to_requests()
    assert request.prompt_name == prompt_name


@in_event_loop
async def test_every_float_reaches_the_client_exactly():
    vector = [*torch.linspace(-1, 1, 99).pow(9).tolist(), 1e-45, 3e38]
    chunk = OutputChunk(finish_reason="stop", usage=Usage(1, 0, 0), vector=vector)
    async with serve(finishes=False) as frontend:
        response = await frontend.answered_with("/v1/embeddings", {"input": "a"}, [OutputChunk(), chunk])
    assert response.json()["data"][0]["embedding"] == vector
