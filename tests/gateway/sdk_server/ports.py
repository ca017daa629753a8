"""An SDK port on a thread of its own, and two kinds of peers for it: libzmq's DEALER and a bare TCP socket."""

import asyncio
import socket
import threading
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from dataclasses import replace

import msgpack
import uvloop
import zmq

from tests.gateway.fakes import AnsweringTable, sdk_port
from tokenbus_gateway.sdk_server.limits import PortLimits

TIMEOUT_SECONDS = 20
HELLO = {"type": "hello", "version": 1}
PING = {"type": "ping"}

GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01NULL".ljust(55, b"\0")
HANDSHAKE = GREETING + b"\x04\x1c\x05READY\x0bSocket-Type\x00\x00\x00\x06DEALER"


def generate(request_id=1, **request):
    return {"type": "generate", "id": request_id, "request": request or {"prompt": "a"}}


def frame_header(size):
    return b"\x02" + size.to_bytes(8)


def frame(command):
    packed = msgpack.packb(command)
    return frame_header(len(packed)) + packed


def limits_with(pool, **changes):
    defaults = PortLimits()
    return replace(defaults, **{pool: replace(getattr(defaults, pool), **changes)})


class Dealer:
    def __init__(self, zmq_socket):
        self.socket = zmq_socket
        self._replies = []

    def send(self, command):
        self.socket.send(command if isinstance(command, bytes) else msgpack.packb(command))

    def receive(self):
        if not self._replies:
            self._replies = msgpack.unpackb(self.socket.recv())
        return self._replies.pop(0)

    def exchange(self, command):
        self.send(command)
        return self.receive()


class RunningPort:
    def __init__(self, table, address, loop, server_key, stack, stop):
        self.table = table
        self.stop = stop
        self.address = address
        self._loop = loop
        self._server_key = server_key
        self._stack = stack
        self._context = stack.enter_context(zmq.Context())

    def dealer(self, hello=True, **options):
        zmq_socket = self._stack.enter_context(self._context.socket(zmq.DEALER))
        if self._server_key:
            zmq_socket.curve_publickey, zmq_socket.curve_secretkey = zmq.curve_keypair()
            zmq_socket.curve_serverkey = self._server_key
        defaults = {"linger": 0, "reconnect_ivl": -1, "rcvtimeo": 1000 * TIMEOUT_SECONDS}
        for name, value in (defaults | options).items():
            setattr(zmq_socket, name, value)
        zmq_socket.connect(self.address)
        dealer = Dealer(zmq_socket)
        if hello:
            assert dealer.exchange(HELLO)["type"] == "welcome"
        return dealer

    def tcp(self, data=b""):
        """Connect and send the bytes. The port may drop the connection before it has taken them all."""
        port = int(self.address.rpartition(":")[2])
        peer = self._stack.enter_context(socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS))
        with suppress(ConnectionError):
            peer.sendall(data)
        return peer

    def call(self, function):
        """Run a function on the port's event loop."""

        async def run():
            return function()

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result(TIMEOUT_SECONDS)

    def assert_serves(self):
        dealer = self.dealer()
        assert dealer.exchange(generate())["type"] == "opened"
        assert dealer.receive()["text"] == "x"
        dealer.socket.close()


@contextmanager
def running_port(key_folder=None, finishes=True, **options):
    """With a folder from `generate_keys`, the port is encrypted."""
    table = AnsweringTable(finishes)
    server_key = None
    if key_folder:
        options["sdk_key"] = key_folder / "sdk.key"
        server_key = (key_folder / "sdk.pub").read_bytes().strip()
    loop = uvloop.new_event_loop()
    serving = AsyncExitStack()
    address = loop.run_until_complete(serving.enter_async_context(sdk_port(table, **options)))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def stop():
        asyncio.run_coroutine_threadsafe(serving.aclose(), loop).result(TIMEOUT_SECONDS)

    try:
        with ExitStack() as stack:
            stack.callback(stop)
            yield RunningPort(table, address, loop, server_key, stack, stop)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def read_until(peer, expected):
    received = b""
    while expected not in received:
        data = peer.recv(1 << 16)
        assert data, "the port has closed the connection"
        received += data


def wait_until_dropped(peer):
    with suppress(ConnectionError):
        while peer.recv(1 << 20):
            pass
