"""Whether the weights fit, and how many KV blocks go beside them."""

from tokenbus_common.errors import FatalError
from tokenbus_common.messages import BLOCK_TOKENS

GIB = 1 << 30


def check_weights_fit(weight_bytes: int, room: int) -> None:
    if weight_bytes > room:
        raise FatalError(
            f"the model does not fit: this rank's weights take {weight_bytes / GIB:.2f} GiB and "
            f"{max(room, 0) / GIB:.2f} GiB is free for them. Raise --tensor-parallel or, on a GPU, "
            "--cuda-memory-fraction, or choose a smaller --dtype"
        )


def count_blocks(block_bytes: int, room: int, usual_bytes: int | None, longest: int, asked_tokens: int | None) -> int:
    """`usual_bytes` of cache, more if the longest request needs it, and never more than there is room for."""
    most = room // block_bytes - 1  # one is the spare
    if asked_tokens:
        blocks = -(-asked_tokens // BLOCK_TOKENS)
    else:
        usual = usual_bytes // block_bytes if usual_bytes else most
        blocks = max(1, min(most, max(usual, -(-longest // BLOCK_TOKENS))))
    if blocks > most:
        raise FatalError(
            f"the KV cache does not fit: {blocks * BLOCK_TOKENS} tokens take {blocks * block_bytes / GIB:.2f} GiB, "
            f"and the weights and the largest step leave {max(room, 0) / GIB:.2f} GiB. Lower --kv-cache-tokens or "
            "--max-batch-tokens, or raise --tensor-parallel or, on a GPU, --cuda-memory-fraction"
        )
    return blocks
