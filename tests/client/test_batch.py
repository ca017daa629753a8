"""`batch` against a real SDK port, whose requests are answered in the same process."""

import asyncio

import pytest

from tests.gateway.fakes import AnsweringTable, sdk_port
from tests.servers import free_ports
from tokenbus import AsyncClient, Client, InvalidRequestError, RequestTimeoutError, UnavailableError
from tokenbus_common.protocol.scheduling import Accepted, Encode
from tokenbus_common.settings import GatewaySettings

PROMPTS = [f"prompt {number}" for number in range(60)]
NEVER_ANSWERED = "never answered"


class EchoTable(AnsweringTable):
    """Answers each request with its prompt. It waits for more to come, and then answers the latest first."""

    def __init__(self, **settings):
        super().__init__(settings=GatewaySettings(**settings))
        self.max_num_open = 0
        self.wake = lambda: asyncio.get_running_loop().call_later(0.005, self.answer)

    def answer(self):
        self.max_num_open = max(self.max_num_open, len(self.requests))
        for _, message in reversed(self.tick(0)):
            if isinstance(message, Encode) and message.request.prompt != NEVER_ANSWERED:
                self.tokenizer_inputs.append(message.request)
                self.receive("", Accepted(attempt=message.route.attempt, num_prompt_tokens=1), 0)
                self.send_token(message.route.attempt, text=message.request.prompt, is_last=True)


async def blocking_batch(address, inputs, **options):
    with Client(address) as client:
        return await asyncio.to_thread(client.batch, inputs, **options)


async def async_batch(address, inputs, **options):
    async with AsyncClient(address) as client:
        return await client.batch(inputs, **options)


@pytest.fixture(params=[blocking_batch, async_batch])
def run_batch(request):
    def run(table, inputs, **options):
        async def scenario():
            async with sdk_port(table) as address:
                return await request.param(address, inputs, **options)

        return asyncio.run(scenario())

    return run


def test_replies_are_in_order_and_no_more_than_the_window_is_open(run_batch):
    table = EchoTable()
    replies = run_batch(table, iter(PROMPTS), max_concurrency=7)
    assert [reply.text for reply in replies] == PROMPTS
    assert 1 < table.max_num_open <= 7


def test_a_batch_larger_than_the_server_takes_runs_each_input_once(run_batch):
    table = EchoTable(max_concurrent_requests=3)
    assert [reply.text for reply in run_batch(table, PROMPTS)] == PROMPTS
    assert sorted(request.prompt for request in table.tokenizer_inputs) == sorted(PROMPTS)


def test_the_choices_of_an_input_are_adjacent_and_their_seeds_count_up(run_batch):
    table = EchoTable()
    assert [reply.text for reply in run_batch(table, ["a", "b"], n=2, seed=5)] == ["a", "a", "b", "b"]
    sent = sorted((request.prompt, request.sampling.seed) for request in table.tokenizer_inputs)
    assert sent == [("a", 5), ("a", 6), ("b", 5), ("b", 6)]


@pytest.mark.parametrize("bad_input", [[-1], "\ud800"], ids=["refused by the server", "refused by the client"])
def test_a_failed_input_is_named_or_returned_in_its_place(run_batch, bad_input):
    inputs = ["a", "b", bad_input, "d"]
    with pytest.raises(InvalidRequestError, match=r"^input 2: ") as caught:
        run_batch(EchoTable(), inputs)
    assert caught.value.index == 2

    a, b, error, d = run_batch(EchoTable(), inputs, return_exceptions=True)
    assert (a.text, b.text, d.text) == ("a", "b", "d")
    assert isinstance(error, InvalidRequestError)
    assert error.index == 2


def test_the_first_error_cancels_the_other_requests():
    async def scenario(table):
        async with asyncio.timeout(30), sdk_port(table) as address, AsyncClient(address) as client:
            with pytest.raises(InvalidRequestError):
                await client.batch([NEVER_ANSWERED, [-1]])
            await client.generate("a")  # The gateway reads a client's commands in order.
            return len(table.requests)

    assert asyncio.run(scenario(EchoTable())) == 0


def test_the_timeout_also_ends_the_wait_for_room(run_batch):
    table = EchoTable(max_concurrent_requests=1)
    results = run_batch(table, [NEVER_ANSWERED] * 3, timeout=0.3, return_exceptions=True)
    assert [type(result) for result in results] == [RequestTimeoutError] * 3


def test_an_absent_server_fails_every_input():
    with Client(f"tcp://127.0.0.1:{free_ports(1)[0]}", connect_timeout=0.1) as client:
        errors = client.batch(PROMPTS, max_concurrency=1, return_exceptions=True)
    assert all(isinstance(error, UnavailableError) for error in errors)
    assert [error.index for error in errors] == list(range(len(PROMPTS)))


def test_a_string_is_no_list_of_inputs(run_batch):
    with pytest.raises(InvalidRequestError, match="not one string"):
        run_batch(EchoTable(), "abc")
