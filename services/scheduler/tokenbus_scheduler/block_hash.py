"""Block hashes, by which the prefix cache finds KV blocks.

The hashes form a chain, so a block's hash covers its own tokens, all earlier tokens, and the root: the tenant, the LoRA
adapter and the request's cache salt. The block in which an image begins also covers the image's digest, since all
images have the same placeholder tokens.
"""

import functools
import json
import struct
from hashlib import blake2b

from tokenbus_common.protocol.images import PromptImage
from tokenbus_common.protocol.kv_transfer import BLOCK_HASH_BYTES, BlockHash
from tokenbus_common.protocol.steps import BLOCK_SIZE

_pack_block = struct.Struct(f"{BLOCK_SIZE}i").pack
_EMPTY_HASHER = blake2b(digest_size=BLOCK_HASH_BYTES)  # Copying a hasher is faster than making one.


@functools.lru_cache(maxsize=1024)
def root_hash(tenant: str, adapter_digest: str | None, cache_salt: str | None) -> BlockHash:
    """The parent of a sequence's first block. Sequences with different roots share no blocks."""
    return blake2b(json.dumps([tenant, adapter_digest, cache_salt]).encode()).digest()


def image_salts(images: list[PromptImage]) -> dict[int, bytes]:
    """By the first position of each block in which images begin."""
    salts: dict[int, bytes] = {}
    for image in images:
        block_start = image.start - image.start % BLOCK_SIZE
        salts[block_start] = salts.get(block_start, b"") + f"{image.start}:{image.digest} ".encode()
    return salts


def extend_block_hashes(
    block_hashes: list[BlockHash], root: BlockHash, token_ids: list[int], num_blocks: int, salts: dict[int, bytes]
) -> None:
    """Append to `block_hashes` until the list covers the first `num_blocks` blocks of `token_ids`."""
    block_hash = block_hashes[-1] if block_hashes else root
    for start in range(len(block_hashes) * BLOCK_SIZE, num_blocks * BLOCK_SIZE, BLOCK_SIZE):
        hasher = _EMPTY_HASHER.copy()
        hasher.update(block_hash + _pack_block(*token_ids[start : start + BLOCK_SIZE]))
        if start in salts:
            hasher.update(salts[start])
        block_hash = hasher.digest()
        block_hashes.append(block_hash)
