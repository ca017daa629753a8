"""What one rank asks another on its transfer socket. A reply is two frames: a PieceReply, and the blocks' bytes."""

from typing import Annotated

from pydantic import Field

from tokenbus_common.protocol.kv_transfer import BlockHash, CacheKind
from tokenbus_common.protocol.records import Record
from tokenbus_worker.kv_transfer.piece import MAX_PIECE_BLOCKS

MAX_HEADER_BYTES = 64 << 10  # of a PieceRequest or a PieceReply


class PieceRequest(Record):
    number: int  # which the reply repeats
    kv_format: str
    kind: CacheKind
    block_hashes: Annotated[list[BlockHash], Field(max_length=MAX_PIECE_BLOCKS)]
    num_steps: int  # as `Fetch.num_peer_steps`


class PieceReply(Record):
    number: int
    checksums: list[int | None] | None = None  # as in Piece. None asks to try again, as steps have yet to finish.
    refusal: str | None = None
