"""Whether the weights fit, and how many KV blocks, states and host blocks go beside them."""

from tokenbus_common.errors import FatalError
from tokenbus_common.machine import free_memory
from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.interface import ModelConfig

GIB = 1 << 30
CODE_BYTES = {"int4": 0.53, "int8": 1.03, "fp8": 1.03}  # for each weight, with its share of a scale, at least


def weight_bytes(family: ModelConfig, loader: WeightLoader) -> int:
    code_type, backend = loader.quantize or loader.checkpoint.quant_type, loader.backend
    each = CODE_BYTES[code_type] if code_type else loader.checkpoint.dtype.itemsize
    if backend.name == "reference":  # it widens every weight
        each = backend.dtype.itemsize
    return int((loader.checkpoint.num_weights() or family.num_weights()) * each / loader.parallel_group.world_size)


def check_weights_fit(weight_bytes: int, room: int) -> None:
    if weight_bytes > room:
        raise FatalError(
            f"the model does not fit: this rank's weights take {weight_bytes / GIB:.2f} GiB and "
            f"{max(room, 0) / GIB:.2f} GiB is free for them. Raise --tensor-parallel or, on a GPU, "
            "--cuda-memory-fraction, or choose a smaller --dtype or --quantize"
        )


def count_blocks(block_bytes: int, room: int, usual_bytes: int | None, longest: int, asked_tokens: int | None) -> int:
    """`usual_bytes` of cache, more if the longest request needs it, and never more than there is room for."""
    most = room // block_bytes - 1  # one is the spare
    if asked_tokens:
        blocks = -(-asked_tokens // BLOCK_SIZE)
    else:
        usual = usual_bytes // block_bytes if usual_bytes else most
        blocks = max(1, min(most, max(usual, -(-longest // BLOCK_SIZE))))
    if blocks > most:
        raise FatalError(
            f"the KV cache does not fit: {blocks * BLOCK_SIZE} tokens take {blocks * block_bytes / GIB:.2f} GiB, "
            f"and the weights and the largest step leave {max(room, 0) / GIB:.2f} GiB. Lower --kv-cache-tokens or "
            "--max-batch-tokens, or raise --tensor-parallel or, on a GPU, --cuda-memory-fraction"
        )
    return blocks


def count_states(
    block_bytes: int, state_bytes: int, room: int, batch_size: int, asked_tokens: int | None
) -> tuple[int, int]:
    """The places in the state cache, and the batch size that leaves some of them for snapshots.

    They take up to half of the room, or whatever a KV cache of `asked_tokens` leaves.
    """
    if not state_bytes:
        return 0, batch_size
    kv_bytes = (count_blocks(block_bytes, room, None, 0, asked_tokens) + 1) * block_bytes if asked_tokens else 0
    share = room - kv_bytes if asked_tokens else room // 2
    states = min(2 * batch_size + 8, share // state_bytes - 1)  # one is the spare
    if states < 2:
        rival, advice = ("--kv-cache-tokens", "Lower that, or raise") if asked_tokens else ("the KV cache", "Raise")
        raise FatalError(
            f"the state cache does not fit: it needs 3 states, which take {3 * state_bytes / GIB:.2f} GiB, and "
            f"{max(share, 0) / GIB:.2f} GiB is left beside the weights and {rival}. {advice} --tensor-parallel or, "
            "on a GPU, --cuda-memory-fraction"
        )
    return states, min(batch_size, states * 2 // 3)


def count_host_blocks(block_bytes: int, swap_gib: float) -> int:
    if swap_gib * GIB > (free := free_memory()):
        raise FatalError(f"--swap-space is {swap_gib:g} GiB, but the host has {free / GIB:.2f} GiB free")
    if 0 < swap_gib * GIB < block_bytes:
        raise FatalError(f"--swap-space is {swap_gib:g} GiB, which holds no block of {block_bytes} bytes")
    return int(swap_gib * GIB) // block_bytes
