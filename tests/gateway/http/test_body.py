"""A JSON body is counted before it is parsed, and is not kept while its reply runs."""

import json
import tracemalloc

import pytest
from starlette.exceptions import HTTPException

from tests.gateway.http.serving import in_event_loop, post, post_headers, serve
from tokenbus_gateway.http.body import check_json_counts

JSON_HEADERS = {"content-type": "application/json"}


@in_event_loop
async def test_every_route_counts_the_lists_of_a_body():
    body = b'{"prompt": [' + b"[1]," * 200_000 + b"this is never parsed"
    async with serve() as frontend:
        methods_by_path = (await frontend.http.get("/openapi.json")).json()["paths"]
        paths = [path for path, methods in methods_by_path.items() if "post" in methods]
        assert "/v1/completions" in paths
        for path in paths:
            response = await frontend.http.post(path, content=body, headers=JSON_HEADERS)
            assert response.status_code in (400, 422)
            assert "200002 arrays and objects" in response.text


@pytest.mark.parametrize(
    ("metadata", "encoding", "cause"),
    [
        pytest.param("[" * 200 + "]" * 200, "utf-8", "nested 201 deep", id="depth"),
        pytest.param("[" + '"",' * 600_000 + "1]", "utf-8", "600003 strings", id="strings"),
        # In UTF-16, one byte of U+2200 is that of a quote.
        pytest.param('["\u2200",' + "[]," * 200_000 + "1]", "utf-16", "arrays and objects", id="utf-16"),
    ],
)
@in_event_loop
async def test_even_an_ignored_field_is_counted(metadata, encoding, cause):
    body = f'{{"prompt": "a", "metadata": {metadata}}}'.encode(encoding)
    async with serve() as frontend:
        response = await frontend.http.post("/v1/completions", content=body, headers=JSON_HEADERS)
        assert response.status_code == 400
        assert cause in response.json()["error"]["message"]


def test_the_values_of_a_body_are_counted():
    """Only a model with a long context takes a body of this size."""
    with pytest.raises(HTTPException, match="3000001 values"):
        check_json_counts(b"[" + b"1," * 3_000_000 + b"1]")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@in_event_loop
async def test_brackets_and_quotes_within_a_string_do_not_count(encoding):
    prompt = '\\"[{,' * 200_000 + "\\"
    body = json.dumps({"prompt": prompt, "stop": ["["]}).encode(encoding)
    async with serve() as frontend:
        assert (await frontend.http.post("/v1/completions", content=body, headers=JSON_HEADERS)).status_code == 200
        assert frontend.table.tokenizer_inputs[0].prompt == prompt


@in_event_loop
async def test_a_content_length_past_the_limit_is_refused_before_the_body_is_sent():
    async with serve() as frontend:
        client = await frontend.connect(post_headers(17 << 20))
        assert (await client.response()).status == 413


@in_event_loop
async def test_a_chunked_body_is_refused_once_it_passes_the_limit():
    async with serve() as frontend:
        client = await frontend.connect(post_headers() + b"%x\r\n" % (17 << 20) + b" " * (5 << 20))
        assert (await client.response()).status == 413


@in_event_loop
async def test_an_open_stream_does_not_keep_its_body():
    padding = "a" * 3_000_000
    request = post(json.dumps({"prompt": "a", "stream": True, "metadata": padding}).encode())
    async with serve(finishes=False) as frontend:
        await (await frontend.connect(request)).response()  # the first request also fills caches
        tracemalloc.start()
        try:
            await (await frontend.connect(request)).response()
            num_kept_bytes, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert len(frontend.table.requests) == 2
        assert num_kept_bytes < len(padding) / 2
