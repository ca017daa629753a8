"""One rank's part of a Fetch: it takes pieces from a peer or from disk, checks them, and writes them to the device."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing

from tokenbus_common.protocol.kv_transfer import Fetch, FetchDone
from tokenbus_worker.kv_transfer.block_store import BlockStore
from tokenbus_worker.kv_transfer.peer_client import PeerClient
from tokenbus_worker.kv_transfer.peer_protocol import PieceRequest
from tokenbus_worker.kv_transfer.piece import Piece, blocks_per_piece


class FetchJob:
    """`run` is for a thread of its own. `connect` gives the client for the peer, and is None for the own disk."""

    def __init__(self, fetch: Fetch, store: BlockStore, connect: Callable[[], PeerClient] | None) -> None:
        self.result: FetchDone | None = None
        self._fetch = fetch
        self._store = store
        self._connect = connect
        self._missing = {kind: dict(blocks) for kind, blocks in fetch.blocks.items()}
        self._is_cancelled = False
        self._write_lock = threading.Lock()

    def cancel(self) -> None:
        """No block is written once this has returned. It waits for one piece's write at most."""
        self._is_cancelled = True
        with self._write_lock:
            pass

    def run(self) -> None:
        start_time = time.monotonic()
        failure = None
        try:
            start_time += self._copy()
        except Exception as error:  # Whatever goes wrong, the blocks are only missing.
            failure = str(error) or repr(error)
        missing = {kind: list(blocks) for kind, blocks in self._missing.items()}
        self.result = FetchDone(
            id=self._fetch.id, missing=missing, seconds=time.monotonic() - start_time, failure=failure
        )

    def _copy(self) -> float:
        """Returns the seconds for which the peer's steps have held the copy up."""
        requests = self._requests()
        if self._connect is None:
            pieces = ((each.number, self._store.read(each.kind, each.block_hashes)) for each in requests)
            self._write_all(requests, pieces)
            return 0
        with closing(self._connect()) as client:
            self._write_all(requests, client.pull(requests, lambda: self._is_cancelled))
            return client.waited_seconds

    def _requests(self) -> list[PieceRequest]:
        requests: list[PieceRequest] = []
        for kind, blocks in self._fetch.blocks.items():
            block_hashes = list(blocks)
            piece_len = blocks_per_piece(self._store.block_bytes[kind])
            for start in range(0, len(block_hashes), piece_len):
                request = PieceRequest(
                    number=len(requests),
                    kv_format=self._store.kv_format,
                    kind=kind,
                    block_hashes=block_hashes[start : start + piece_len],
                    num_steps=self._fetch.num_peer_steps,
                )
                requests.append(request)
        return requests

    def _write_all(self, requests: list[PieceRequest], pieces: Iterable[tuple[int, Piece]]) -> None:
        for number, piece in pieces:
            kind = requests[number].kind
            block_hashes = requests[number].block_hashes
            rows = self._store.intact_rows(kind, block_hashes, piece)
            blocks = [self._fetch.blocks[kind][block_hashes[row]] for row in rows]
            with self._write_lock:
                if self._is_cancelled:
                    return
                self._store.write(
                    kind, blocks, piece.contents if len(rows) == len(block_hashes) else piece.contents[rows]
                )
            for row in rows:
                del self._missing[kind][block_hashes[row]]
