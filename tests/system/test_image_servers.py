"""Pictures on real processes, with several ranks, phases, a drain and a disk cache, against a plain server."""

import json
import os
import signal
from dataclasses import dataclass, field

import pytest

import tokenbus
from tests.servers import Processes, until
from tests.vision_models import file_of, random_picture, save_vision_model

pytestmark = pytest.mark.slow

FLAGS = ("--device", "cpu", "--threads", 1, "--json-output", "--log-level", "debug")
PICTURE = file_of(random_picture(70, 30))
TWIN = file_of(random_picture(70, 30, seed=1))
LONG_TEXT = "Look at this. " * 100  # worth fetching, and it puts a picture's end into the prompt's last, partial block
PROMPTS = {
    "picture first": [PICTURE, LONG_TEXT],
    "twin first": [TWIN, LONG_TEXT],
    "picture last": [LONG_TEXT, PICTURE],
}
NUM_TOKENS = 40
NUM_DISTURBED_TOKENS = 2000


@dataclass
class Reply:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    num_cached_tokens: int = field(default=0, compare=False)


def chat(server, prompt_name, max_tokens=NUM_TOKENS, fault=None):
    """`fault` is called once, after the first token."""
    content = [
        tokenbus.image_part(part) if isinstance(part, bytes) else {"type": "text", "text": part}
        for part in PROMPTS[prompt_name]
    ]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": max_tokens, "ignore_eos": True, "seed": 1}
    body |= {"logprobs": True, "return_token_ids": True, "stream": True, "stream_options": {"include_usage": True}}
    reply = Reply()
    with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if not line.startswith("data: {"):
                continue
            event = json.loads(line.removeprefix("data: "))
            if event.get("usage"):
                reply.num_cached_tokens = event["usage"]["prompt_tokens_details"]["cached_tokens"]
            for choice in event["choices"]:
                if choice.get("token_ids"):
                    reply.token_ids += choice["token_ids"]
                    reply.logprobs += [entry["logprob"] for entry in choice["logprobs"]["content"]]
            if fault and reply.token_ids:
                fault()
                fault = None
    assert len(reply.token_ids) == max_tokens
    return reply


def serve(processes, folder, *flags, num_workers=1):
    server = processes.gateway("serve", folder, *FLAGS, *flags).ready()
    until(lambda: len(server.pids("worker")) == num_workers, 240)
    return server


def num_encodings(server):
    return server.process.output().count("encoded an image")


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    model_folder = tmp_path_factory.mktemp(request.param)
    save_vision_model(model_folder, request.param)
    return model_folder


@pytest.fixture(scope="module")
def plain(folder, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("plain")) as started:
        yield serve(started, folder)


@pytest.mark.parametrize("folder", ["qwen3_vl"], indirect=True)
def test_two_ranks_see_what_one_sees_and_a_reply_outlives_either(processes, folder, plain):
    server = serve(processes, folder, "--tensor-parallel", 2, num_workers=2)
    expected = chat(plain, "picture last")
    reply = chat(server, "picture last", max_tokens=150)
    assert reply.token_ids[:NUM_TOKENS] == expected.token_ids
    assert reply.logprobs[:NUM_TOKENS] == pytest.approx(expected.logprobs, abs=1e-3)

    last_rank = server.pids("worker")[-1]
    assert chat(server, "picture last", max_tokens=150, fault=lambda: os.kill(last_rank, signal.SIGKILL)) == reply
    assert server.metric("tokenbus_recomputed_tokens_total") > 0


@pytest.mark.parametrize("folder", ["qwen3_vl", "gemma3"], indirect=True)
def test_a_reply_goes_to_the_decode_worker_and_back_in_a_drain_and_is_encoded_once(processes, folder, plain):
    one_token_a_step = ("--multi-step-time", 0, "--speculate", 0)  # so that the reply outlasts the drain
    server = serve(processes, folder, "--prefill-workers", 1, *one_token_a_step, num_workers=2)
    assert chat(server, "picture last") == chat(plain, "picture last")
    assert server.metric("tokenbus_kv_fetched_blocks_total") > 0
    assert num_encodings(server) == 1

    (decode_worker,) = [member["pid"] for member in server.status()["members"] if member.get("phase") == "decode"]
    num_fetched_blocks = server.metric("tokenbus_kv_fetched_blocks_total")

    def drain():
        until(lambda: server.metric("tokenbus_kv_fetched_blocks_total") > num_fetched_blocks + len(LONG_TEXT) // 16)
        os.kill(decode_worker, signal.SIGTERM)

    drained = chat(server, "twin first", NUM_DISTURBED_TOKENS, fault=drain)
    assert drained == chat(plain, "twin first", NUM_DISTURBED_TOKENS)
    assert server.metric("tokenbus_recoveries_total") == 1
    assert num_encodings(server) == 2


@pytest.mark.parametrize("folder", ["qwen3_5"], indirect=True)
def test_the_disk_has_a_picture_after_a_restart_and_not_its_twin(processes, folder, tmp_path):
    flags = ("--disk-cache", tmp_path / "disk", "--disk-cache-size", 0.05)
    server = serve(processes, folder, *flags)
    expected = chat(server, "picture first")
    server.process.terminate()
    assert server.process.wait(60) == 0

    server = serve(processes, folder, *flags)
    server.choice([1], max_tokens=1)  # The worker has reported its disk before it answers this.
    twin = chat(server, "twin first")
    assert twin.num_cached_tokens == 0
    assert twin != expected
    reply = chat(server, "picture first")
    assert reply == expected
    assert reply.num_cached_tokens > len(LONG_TEXT)
    assert num_encodings(server) == 1
