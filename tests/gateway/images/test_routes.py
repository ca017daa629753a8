"""Each API's image parts, in the shapes of its own client library, and the room for them in a body."""

import base64
import json

import pytest
from anthropic.types import ImageBlockParam
from openai.types.responses import ResponseInputImageParam
from pydantic import TypeAdapter

from tests.gateway.fakes import sdk_port
from tests.gateway.http.serving import in_event_loop, serve, until
from tests.gateway.images.examples import BLUE, CHAT, RED, about, data_url, digest_url, serve_vision, urls_of
from tokenbus import AsyncClient, InvalidRequestError, image_part
from tokenbus_common.plan import GatewayPlan
from tokenbus_common.settings import TenantSettings
from tokenbus_gateway import size_limit
from tokenbus_gateway.http import body as http_body

LARGE = RED * 400  # more than `small_text_limit` lets a text be


def input_image(data):
    part = {"type": "input_image", "image_url": data_url(data), "detail": "auto"}
    return TypeAdapter(ResponseInputImageParam).validate_python(part)


def image_block(data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return ImageBlockParam(type="image", source=source)


def user(*content):
    return {"role": "user", "content": list(content)}


def outline(request):
    """Each message's role, with its texts and image URLs."""
    return [
        (message.role, [getattr(part, "text", None) or part.image_url.url for part in message.content])
        for message in request.chat.messages
        if message.image_parts
    ]


@pytest.fixture(autouse=True)
def small_text_limit(monkeypatch):
    monkeypatch.setattr(size_limit, "MAX_REQUEST_BYTES", 100_000)


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
@in_event_loop
async def test_a_chat_takes_a_url_bare_or_in_an_object(path):
    bare = {"type": "image_url", "image_url": data_url(LARGE)}
    detailed = {"type": "image_url", "image_url": {"url": data_url(BLUE), "detail": "low"}}
    async with serve_vision() as frontend:
        request, ignored = await frontend.converted(path, {"messages": [user(bare, detailed)]})
    assert urls_of(request) == [digest_url(LARGE), digest_url(BLUE)]
    assert ignored == {"detail"}


@pytest.mark.parametrize("output_type", ["function_call_output", "custom_tool_call_output"])
@in_event_loop
async def test_responses_takes_images_in_messages_and_outputs(output_type):
    texts = [{"type": "input_text", "text": text} for text in "ab"]
    items = [
        user(*texts, input_image(BLUE), texts[0]),
        {"type": "function_call", "call_id": "1", "name": "look"},
        {"type": output_type, "call_id": "1", "output": [input_image(LARGE)]},
    ]
    async with serve_vision() as frontend:
        request, _ = await frontend.converted("/v1/responses", {"input": items})
    assert outline(request) == [("user", ["a\nb", digest_url(BLUE), "a"]), ("tool", [digest_url(LARGE)])]


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
@in_event_loop
async def test_messages_takes_images_in_turns_and_results(path):
    by_url = ImageBlockParam(type="image", source={"type": "url", "url": data_url(BLUE)})
    messages = [
        user(by_url, {"type": "text", "text": "a"}),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look"}]},
        user({"type": "tool_result", "tool_use_id": "1", "content": [image_block(LARGE)], "is_error": True}),
    ]
    async with serve_vision() as frontend:
        request, _ = await frontend.converted(path, {"messages": messages})
    assert outline(request) == [("user", [digest_url(BLUE), "a"]), ("tool", ["Error: ", digest_url(LARGE)])]


@in_event_loop
async def test_file_ids_and_an_assistants_images_are_refused():
    cases = [
        (CHAT, user({"type": "image_url", "image_url": {"file_id": "f"}}), "file_id"),
        ("/v1/responses", user({"type": "input_image", "file_id": "f"}), "file_id"),
        ("/v1/messages", user({"type": "image", "source": {"type": "file", "file_id": "f"}}), "file_id"),
        ("/v1/responses", {"role": "assistant", "content": [input_image(RED)]}, "image"),
        ("/v1/messages", {"role": "assistant", "content": [image_block(RED)]}, "image"),
    ]
    async with serve_vision() as frontend:
        for path, message, cause in cases:
            response = await frontend.http.post(path, json={"input" if "responses" in path else "messages": [message]})
            assert response.status_code == 400
            assert cause in response.json()["error"]["message"]


@in_event_loop
async def test_only_images_get_more_room_and_only_where_a_model_takes_them():
    with_image = {"messages": about(data_url(LARGE)), "n": 2}
    with_text = {"messages": [*about(data_url(RED)), {"role": "user", "content": "a" * 100_000}]}
    async with serve() as frontend:
        assert (await frontend.http.post(CHAT, json=with_image)).status_code == 413
        frontend.table.take_images(1)
        await frontend.converted(CHAT, with_image)
        assert (await frontend.http.post(CHAT, json=with_text)).status_code == 413
        assert (await frontend.http.post("/v1/completions", json={"prompt": "a", **with_image})).status_code == 413
        cut = json.dumps(with_image)[:-1]
        response = await frontend.http.post(CHAT, content=cut, headers={"Content-Type": "application/json"})
        assert "not valid JSON" in response.json()["error"]["message"]


@pytest.mark.parametrize("slice_bytes", [1, 2, 3, 5])
@in_event_loop
async def test_a_body_is_counted_alike_wherever_its_slices_end(monkeypatch, slice_bytes):
    monkeypatch.setattr(http_body, "SLICE_BYTES", slice_bytes)
    monkeypatch.setattr(http_body, "MAX_BODY_VALUES", 1)
    with pytest.raises(http_body.HTTPException, match="has 4 values"):
        await http_body.check_json_counts_in_slices(json.dumps(['\\",', "\\", '",,\\\\', "\n,"]).encode())


@in_event_loop
async def test_an_images_bytes_do_not_count_as_a_tenants_tokens():
    async with serve_vision(finishes=False) as frontend:
        table = frontend.table
        tenants = {"mail": TenantSettings(keys=("k",), tokens_per_minute=10_000)}
        table.apply(GatewayPlan(models=table.plan.models, tenants=tenants), 0)
        table.wake = lambda: None  # The estimates stand while no attempt is accepted.
        async with sdk_port(table) as address, AsyncClient(address, api_key="k") as client:
            streams = [client.stream_chat(about(data_url(LARGE))) for _ in range(3)]
            await until(lambda: len(table.requests) == len(streams))


@in_event_loop
async def test_the_sdk_takes_a_path_or_bytes(tmp_path):
    (tmp_path / "cat.png").write_bytes(LARGE)
    parts = [image_part(tmp_path / "cat.png"), image_part(str(tmp_path / "cat.png")), image_part(BLUE)]
    async with serve_vision() as frontend, sdk_port(frontend.table) as address, AsyncClient(address) as client:
        await client.chat([user(*parts)])
        with pytest.raises(InvalidRequestError, match="larger than the limit of 100000"):
            await client.chat([user(parts[2], {"type": "text", "text": "a" * 100_000})])
    assert urls_of(frontend.table.tokenizer_inputs[0]) == [digest_url(LARGE), digest_url(LARGE), digest_url(BLUE)]
