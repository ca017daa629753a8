"""A piece: the blocks that are read, sent and written at once, and their checksums."""

from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenbus_common.protocol.kv_transfer import BlockHash, CacheKind

PIECE_BYTES = 4 << 20  # unless one block is larger
MAX_PIECE_BLOCKS = 1024

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Piece:
    contents: Bytes  # [block, byte]
    checksums: list[int | None]  # None for a block that was not found, whose row holds anything


def blocks_per_piece(block_bytes: int) -> int:
    return min(max(1, PIECE_BYTES // max(1, block_bytes)), MAX_PIECE_BLOCKS)


def checksum(kv_format: str, kind: CacheKind, block_hash: BlockHash, contents: Bytes) -> int:
    """It covers what the block is said to be, so another block's bytes fail it as damaged ones do."""
    seed = xxhash.xxh3_64_intdigest(f"{kv_format} {kind}".encode() + block_hash)
    return xxhash.xxh3_64_intdigest(contents.data, seed)
