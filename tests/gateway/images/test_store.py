import asyncio

from tests.gateway.http.serving import in_event_loop, serve, until
from tests.gateway.images.examples import BLUE, CHAT, RED, about, data_url, digest_url, refusal, serve_vision, urls_of
from tokenbus_common.protocol.images import GetImage, ImageBytes, image_digest
from tokenbus_gateway.images import limits


def served_bytes(table, data):
    ((receiver, answer),) = table.receive("worker-7", GetImage(digest=image_digest(data)), 0)
    assert receiver == "worker-7"
    assert isinstance(answer, ImageBytes)
    return answer.data


@in_event_loop
async def test_the_bus_gets_digests_and_the_bytes_last_until_the_last_request_ends():
    async with serve_vision(finishes=False) as frontend:
        table = frontend.table
        bodies = [{"messages": about(data_url(RED), data_url(BLUE)), "n": 2}, {"messages": about(data_url(RED))}]
        posts = []
        for body, num_attempts in zip(bodies, (2, 3), strict=True):
            posts.append(asyncio.create_task(frontend.http.post(CHAT, json=body)))
            await until(lambda num_attempts=num_attempts: len(table.tokenizer_inputs) == num_attempts)
        assert urls_of(table.tokenizer_inputs[1]) == [digest_url(RED), digest_url(BLUE)]

        expected_after_each_end = [(RED, BLUE), (RED, None), (None, None)]
        for request, expected in zip(list(table.requests), expected_after_each_end, strict=True):
            table.send_token(request.route.attempt, is_last=True)
            assert (served_bytes(table, RED), served_bytes(table, BLUE)) == expected
        assert [response.status_code for response in await asyncio.gather(*posts)] == [200, 200]


@in_event_loop
async def test_the_models_entry_says_whether_it_takes_images():
    async with serve() as frontend:
        assert (await frontend.http.get("/v1/models")).json()["data"][0]["input_modalities"] == ["text"]
        assert "takes only text" in await refusal(frontend, about(data_url(RED)))
        frontend.table.take_images(1)
        assert (await frontend.http.get("/v1/models")).json()["data"][0]["input_modalities"] == ["text", "image"]


@in_event_loop
async def test_bad_images_are_refused_by_their_place():
    async with serve_vision() as frontend:
        good = data_url(RED)
        assert "4 images; the limit is 3" in await refusal(frontend, about(*[good] * 4))
        assert "role system" in await refusal(frontend, about(good, role="system"))
        causes = {
            digest_url(RED): "must begin with",
            "file:///cat.png": "must begin with",
            "cat.png": "must begin with",
            f"http://127.0.0.1:{frontend.port}/health": "--allowed-media-domains",
            "data:image/png;base64": "must look like",
            "data:image/png;base64,": "empty",
            "data:image/png;base64,b'AAAA'": "not valid base64",
            "data:image/png;base64,AAAAA": "not valid base64",
        }
        for url, cause in causes.items():
            message = await refusal(frontend, about(good, url))
            assert message.startswith("image 2 of 2: ")
            assert cause in message
        assert served_bytes(frontend.table, RED) is None


@in_event_loop
async def test_sizes_are_limited_for_a_file_a_request_and_the_gateway(monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", len(RED))
    monkeypatch.setattr(limits, "MAX_REQUEST_IMAGE_BYTES", 2 * len(RED))
    async with serve_vision() as frontend:
        assert "larger than" in await refusal(frontend, about(data_url(RED + b"x")))
        assert "larger than" in await refusal(frontend, about(data_url(RED + b"x") + "\n"))
        assert "image 3 of 3" in await refusal(frontend, about(*[data_url(RED)] * 3))

        monkeypatch.setattr(limits, "MAX_OPEN_IMAGE_BYTES", 3 * len(RED))
        await refusal(frontend, about(*[data_url(RED)] * 2), status=429)
        for _ in range(2):  # Choices count once, and an ended request counts for nothing.
            await frontend.converted(CHAT, {"messages": about(data_url(RED)), "n": 4})
