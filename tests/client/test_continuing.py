"""What the client carries to the next gateway when it continues a reply."""

import asyncio
from datetime import datetime

import msgpack
import zmq
import zmq.asyncio

from tests.gateway.fakes import AnsweringTable, sdk_port
from tests.model_info import MODEL_INFO
from tokenbus import AsyncClient

CHAT = [{"role": "user", "content": "What day is it?"}]
FIRST_TIME = "2030-01-01T23:59:59+09:00"


async def lose_first_gateway(next_address):
    """Begin a chat at a gateway that then closes. Returns the client and its stream."""
    table = AnsweringTable(finishes=False, wall_clock=lambda: datetime.fromisoformat(FIRST_TIME))
    async with sdk_port(table) as address:
        client = AsyncClient([address, next_address])
        stream = client.stream_chat(CHAT, timeout=30)
        await anext(stream)
    return client, stream


def test_the_next_gateway_is_held_to_the_model_and_to_the_time_in_the_prompt():
    table = AnsweringTable()

    async def scenario():
        async with sdk_port(table) as address:
            client, stream = await lose_first_gateway(address)
            async with client:
                await anext(stream)

    asyncio.run(scenario())
    (continued,) = table.tokenizer_inputs
    assert continued.output == [7]
    assert continued.model_digest == MODEL_INFO.digest
    assert continued.prompt_time == FIRST_TIME


def test_the_request_gains_no_field_that_an_older_gateway_would_refuse():
    async def scenario():
        with zmq.asyncio.Context() as context, context.socket(zmq.ROUTER) as older_gateway:
            older_gateway.linger = 0
            older_gateway.rcvtimeo = 30_000
            port = older_gateway.bind_to_random_port("tcp://127.0.0.1")
            client, _stream = await lose_first_gateway(f"tcp://127.0.0.1:{port}")
            async with client:
                while True:
                    _, frame = await older_gateway.recv_multipart()
                    command = msgpack.unpackb(frame)
                    if command["type"] == "generate":
                        return command

    command = asyncio.run(scenario())
    assert command["model_digest"] == MODEL_INFO.digest
    assert not {"model_digest", "prompt_time"} & set(command["request"])
