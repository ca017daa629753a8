"""The socket at which other groups pull this rank's blocks, and the thread that serves it."""

import threading
from contextlib import suppress

import msgpack
import zmq

from tokenbus_common.bus.address import BusAddress, Socket
from tokenbus_common.bus.direct import bind_direct_socket
from tokenbus_common.bus.keys import KeyCheck
from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_common.protocol.codec import encode
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.kv_transfer.block_store import BlockStore
from tokenbus_worker.kv_transfer.peer_protocol import MAX_HEADER_BYTES, PieceReply, PieceRequest
from tokenbus_worker.kv_transfer.piece import Bytes, blocks_per_piece

MAX_QUEUED_PIECES = 8  # for one peer, which asks for fewer at a time. Further replies are dropped.


class PeerServer:
    """Raises FatalError if it cannot listen. The thread ends when the context is terminated."""

    def __init__(
        self, store: BlockStore, bus: BusAddress, context: zmq.Context[Socket], settings: WorkerSettings
    ) -> None:
        self._store = store
        self._socket = bus.new_socket(context, zmq.ROUTER)
        self._socket.maxmsgsize = MAX_HEADER_BYTES
        self._socket.sndhwm = MAX_QUEUED_PIECES
        self._socket.rcvhwm = MAX_QUEUED_PIECES
        self._key_check = KeyCheck(context, bus.key, [self._socket])
        try:
            self.address = bind_direct_socket(self._socket, bus, settings.transfer_host, settings.transfer_port)
        except FatalError:
            self.close()
            self._socket.close()
            raise
        threading.Thread(target=self._run, name="peer-server", daemon=True).start()

    def close(self) -> None:
        self._key_check.close()

    def _run(self) -> None:
        with suppress(zmq.ContextTerminated), self._socket:
            while True:
                peer, *frames = self._socket.recv_multipart()
                try:
                    request = PieceRequest.model_validate(msgpack.unpackb(frames[0]))
                except (ValueError, TypeError):
                    continue
                try:
                    reply, contents = self._answer(request)
                except Exception as error:  # such as a device that has no memory left for the piece
                    log.warning("blocks cannot be read for another worker", cause=repr(error))
                    reply, contents = PieceReply(number=request.number, refusal=repr(error)[:1000]), None
                data = b"" if contents is None or not contents.size else contents.data
                self._socket.send_multipart([peer, encode(reply), data], copy=False)

    def _answer(self, request: PieceRequest) -> tuple[PieceReply, Bytes | None]:
        store = self._store
        if request.kv_format != store.kv_format:
            return PieceReply(number=request.number, refusal="it has another KV format"), None
        if len(request.block_hashes) > blocks_per_piece(store.block_bytes[request.kind]):
            return PieceReply(number=request.number, refusal="the piece is too large"), None
        if not store.mirror.can_answer(request.kind, request.block_hashes, request.num_steps):
            return PieceReply(number=request.number), None
        piece = store.read(request.kind, request.block_hashes)
        return PieceReply(number=request.number, checksums=piece.checksums), piece.contents
