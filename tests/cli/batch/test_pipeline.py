import asyncio
import json

import pytest

from tests.cli.batch.jobs import ROUTE, EchoServer
from tests.servers import free_ports
from tokenbus_cli.batch import sender
from tokenbus_cli.batch.input_file import Request
from tokenbus_cli.batch.pipeline import send_all
from tokenbus_cli.batch.settings import SendSettings
from tokenbus_common.errors import FatalError

PROMPTS = [str(number) for number in range(60)]


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(sender, "RETRY_PAUSES", (0, 0))
    monkeypatch.setattr(sender, "DEFAULT_RETRY_AFTER", 0.01)


def request_for(prompt):
    return Request(prompt, prompt, ROUTE, json.dumps({"prompt": prompt}).encode())


def run(server, prompts, **settings):
    """The results by prompt, in the order in which they ended."""
    results = []

    def requests():
        for num_read, prompt in enumerate(prompts):
            assert num_read - len(results) < SendSettings(**settings).max_concurrency
            yield request_for(prompt)

    async def scenario():
        async with server.running() as url:
            await send_all(requests(), SendSettings(url=f"{url}/v1/", **settings), results.append, print)

    asyncio.run(scenario())
    assert len(results) == len(prompts)
    return {result.custom_id: result for result in results}


def test_rows_are_read_only_as_the_window_has_room():
    server = EchoServer()
    results = run(server, PROMPTS, max_concurrency=5, api_key="secret")
    assert all(result.response["body"] == {"prompt": prompt} for prompt, result in results.items())
    assert 1 < server.max_num_open <= 5
    assert server.authorization == "Bearer secret"


def test_a_full_server_fails_no_row():
    server = EchoServer(capacity=3, faults={"0": [429] * 10})
    assert not any(result.has_failed for result in run(server, PROMPTS).values())
    assert server.answered == dict.fromkeys(PROMPTS, 1)


def test_only_a_passing_fault_is_tried_again():
    faults = {"passing": [503, "disconnect"], "lasting": [503] * 3, "wrong": [400], "broken": [500]}
    results = run(EchoServer(faults=faults), list(faults))
    statuses = {prompt: result.response["status_code"] for prompt, result in results.items()}
    assert statuses == {"passing": 200, "lasting": 503, "wrong": 400, "broken": 500}


def test_a_row_that_hangs_holds_up_no_other_and_times_out():
    results = run(EchoServer(faults={"slow": ["hang"]}), ["slow", "a", "b"], max_concurrency=2, request_timeout=1)
    assert list(results) == ["a", "b", "slow"]
    assert results["slow"].error["code"] == "timeout"


def test_a_wrong_key_stops_the_run():
    with pytest.raises(FatalError, match="--api-key"):
        run(EchoServer(faults={"0": [401]}), PROMPTS)


def test_an_absent_server_stops_the_run_and_fails_no_row():
    settings = SendSettings(url=f"http://127.0.0.1:{free_ports(1)[0]}", reconnect_timeout=0)
    results = []
    with pytest.raises(FatalError, match="has been absent"):
        asyncio.run(send_all(map(request_for, PROMPTS), settings, results.append, print))
    assert results == []
