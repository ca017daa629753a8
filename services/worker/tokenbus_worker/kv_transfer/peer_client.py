"""Pulling pieces from the same rank of another group."""

import time
from collections import deque
from collections.abc import Callable, Iterator

import msgpack
import numpy as np
import zmq

from tokenbus_common.bus.address import BusAddress, Socket
from tokenbus_common.bus.direct import connect_direct_socket
from tokenbus_common.protocol.codec import encode
from tokenbus_worker.kv_transfer.peer_protocol import MAX_HEADER_BYTES, PieceReply, PieceRequest
from tokenbus_worker.kv_transfer.piece import PIECE_BYTES, Piece

NUM_PIECES_IN_FLIGHT = 3  # so that reading, sending and writing overlap
REPLY_TIMEOUT_SECONDS = 5.0
POLL_MILLISECONDS = 50
RETRY_SECONDS = 0.003


class PeerError(Exception):
    """The peer gives no further piece."""


class PeerClient:
    """One fetch's connection. `block_bytes` is the size of the largest kind of block."""

    def __init__(self, bus: BusAddress, context: zmq.Context[Socket], address: str, block_bytes: int) -> None:
        self.waited_seconds = 0.0  # for the peer's steps
        self._address = address
        self._socket = bus.new_socket(context, zmq.DEALER)
        self._socket.maxmsgsize = max(PIECE_BYTES, block_bytes) + MAX_HEADER_BYTES
        self._bus = bus

    def close(self) -> None:
        self._socket.close()

    def pull(self, requests: list[PieceRequest], is_cancelled: Callable[[], bool]) -> Iterator[tuple[int, Piece]]:
        """Yields each request's number, which is its index, and its piece. Raises PeerError, ValueError or ZMQError."""
        connect_direct_socket(self._socket, self._bus, self._address)
        unsent = deque(requests)
        awaited: set[int] = set()
        while unsent or awaited:
            while unsent and len(awaited) < NUM_PIECES_IN_FLIGHT:
                request = unsent.popleft()
                self._socket.send(encode(request), zmq.DONTWAIT)
                awaited.add(request.number)
            asked_at = time.monotonic()
            reply, data = self._receive(is_cancelled)
            if reply.refusal or reply.number not in awaited:
                raise PeerError(f"{self._address} refuses: {reply.refusal}")
            awaited.remove(reply.number)
            if reply.checksums is None:
                unsent.appendleft(requests[reply.number])
                time.sleep(RETRY_SECONDS)
                self.waited_seconds += time.monotonic() - asked_at
            else:
                contents = np.frombuffer(data.buffer, np.uint8).reshape(len(reply.checksums), -1)
                yield reply.number, Piece(contents, reply.checksums)

    def _receive(self, is_cancelled: Callable[[], bool]) -> tuple[PieceReply, zmq.Frame]:
        deadline = time.monotonic() + REPLY_TIMEOUT_SECONDS
        while not is_cancelled() and time.monotonic() < deadline:
            if self._socket.poll(POLL_MILLISECONDS):
                header, data = self._socket.recv_multipart(copy=False)
                return PieceReply.model_validate(msgpack.unpackb(header.bytes)), data
        raise PeerError(f"{self._address} did not answer in {REPLY_TIMEOUT_SECONDS:g} s; see --transfer-host")
