"""A client that was made before `fork()`. The forks happen in a script, away from pytest's own threads."""

import asyncio
import subprocess
import sys

import pytest

from tests.gateway.fakes import AnsweringTable, sdk_port

PRELUDE = """
import asyncio, os, signal, sys
from tokenbus import AsyncClient, Client, TokenbusError

def in_child(function):
    if os.fork() == 0:
        signal.alarm(20)
        function()
        sys.exit()  # This runs the finalizers, as the end of a real program does.
    assert os.wait()[1] == 0

def raises(function, cause):
    try:
        function()
    except TokenbusError as error:
        assert cause in str(error), error
    else:
        sys.exit("no error was raised")
"""


def run_script(script, table):
    async def scenario():
        async with sdk_port(table) as address:
            command = [sys.executable, "-c", PRELUDE + script, address]
            await asyncio.to_thread(subprocess.run, command, check=True, timeout=60)

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("client_type", "call"),
    [("Client", "client.generate('a')"), ("AsyncClient", "asyncio.run(client.generate('a'))")],
)
def test_a_client_works_in_the_child_the_grandchild_and_the_parent(client_type, call):
    script = f"""
client = {client_type}(sys.argv[1])

def generate():
    assert {call}.text == "x"

generate()
in_child(lambda: (generate(), in_child(generate), generate()))
generate()
"""
    table = AnsweringTable()
    run_script(script, table)
    assert len(table.tokenizer_inputs) == 5


def test_an_open_stream_stays_with_the_parent():
    script = """
client = Client(sys.argv[1])
stream = client.stream("a")
next(stream)
in_child(lambda: raises(lambda: next(stream), "fork"))
in_child(lambda: (stream.cancel(), client.close()))
next(client.stream("finish the first"))
assert next(stream).finish_reason == "length"
"""

    class Table(AnsweringTable):
        def open(self, inputs, *args):
            for request in list(self.requests):
                self.send_token(request.route.attempt, is_last=True)
            return super().open(inputs, *args)

    run_script(script, Table(finishes=False))


def test_a_closed_client_stays_closed_in_the_child():
    script = """
client = Client(sys.argv[1])
client.close()
in_child(lambda: raises(lambda: client.generate("a"), "closed"))
"""
    run_script(script, AnsweringTable())
