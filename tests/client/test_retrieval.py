"""What `embed` and `rerank` check and send."""

import asyncio

import pytest

from tokenbus import AsyncClient, Client, InvalidRequestError
from tokenbus.connection import request_for


def unread_documents():
    pytest.fail("a request was built")
    yield


def test_a_negative_top_n_is_refused_before_any_request():
    with pytest.raises(InvalidRequestError, match="top_n"):
        Client().rerank("a", unread_documents(), top_n=-1)
    with pytest.raises(InvalidRequestError, match="top_n"):
        asyncio.run(AsyncClient().rerank("a", unread_documents(), top_n=-1))


@pytest.mark.parametrize(("name", "value"), [("prompt_name", "query"), ("max_document_tokens", 5), ("dimensions", 8)])
def test_a_retrieval_field_is_sent_only_when_it_is_given(name, value):
    assert request_for("a", {name: value}, chat=False)[name] == value
    request = request_for("a", {name: None}, chat=False)
    assert name not in request | request["sampling"]
