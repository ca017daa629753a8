"""/v1/rerank and the SDK's `rerank`."""

import pytest
import torch
import transformers

from tokenbus import Client, InvalidRequestError

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How long is the Danube?"
DOCUMENTS = ["Vienna lies on the Danube.", "The Danube is 2,850 km long.", "Rain fell all day. " * 200, ""]


def test_documents_are_ranked_by_the_model_s_own_scores(processes):
    server = processes.gateway("serve", MODEL, "--device", "cpu").ready()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    inputs = tokenizer([QUERY] * len(DOCUMENTS), DOCUMENTS, padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        logits = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)(**inputs).logits
    scores, order = logits[:, 0].sigmoid().sort(descending=True)

    body = server.http.post("/v1/rerank", json={"query": QUERY, "documents": DOCUMENTS}).json()
    assert [result["index"] for result in body["results"]] == order.tolist()
    assert [result["relevance_score"] for result in body["results"]] == pytest.approx(scores.tolist(), rel=5e-3)
    assert body["results"][0]["document"] == {"text": DOCUMENTS[1]}
    assert body["usage"]["total_tokens"] == inputs["attention_mask"].sum()

    objects = [{"text": document} for document in DOCUMENTS]
    request = {"query": QUERY, "documents": objects, "top_n": 1, "return_documents": False}
    best = {"index": 1, "relevance_score": body["results"][0]["relevance_score"]}
    assert server.http.post("/rerank", json=request).json()["results"] == [best]
    with Client(server.sdk) as client:
        assert [vars(result) for result in client.rerank(QUERY, DOCUMENTS, top_n=1)] == [best]
        (sdk_cut,) = client.rerank("a", DOCUMENTS[2:3], max_document_tokens=5)
        with pytest.raises(InvalidRequestError, match="gives relevance scores, not embeddings"):
            client.embed(["A cat."])

    cut = server.http.post("/v2/rerank", json={"query": "a", "documents": DOCUMENTS[2:3], "max_tokens_per_doc": 5})
    assert cut.json()["usage"]["total_tokens"] == 9
    assert cut.json()["results"][0]["relevance_score"] == sdk_cut.relevance_score
    for changes, param in [({"documents": []}, "documents"), ({"rank_fields": ["title"]}, "rank_fields")]:
        assert server.http.post("/v2/rerank", json=request | changes).json()["error"]["param"] == param
