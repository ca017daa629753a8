"""Whether the weights fit, and how many KV blocks, state slots and host blocks fit beside them."""

from dataclasses import dataclass
from functools import partial

from tokenbus_common.errors import FatalError, NoRoomError
from tokenbus_common.machine import free_memory
from tokenbus_common.protocol.steps import BLOCK_SIZE, NUM_EXTRA_WINDOW_BLOCKS
from tokenbus_worker.arithmetic import GIB, cdiv
from tokenbus_worker.layers.interface import CacheTensors
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.interface import ModelConfig
from tokenbus_worker.startup.limits import BatchLimits

# These include a weight's share of its group's scale.
MIN_BYTES_PER_QUANTIZED_WEIGHT = {"int4": 0.53, "fp4": 0.53, "int8": 1.03, "fp8": 1.03}
MIN_STATE_SLOTS = 2  # one for a running sequence and one for a snapshot
UNBACKED_BLOCKS_PER_WINDOW_BLOCK = 8  # see docs/architecture.md
NUM_EXTRA_SNAPSHOTS = 8  # beyond one snapshot for every running sequence


@dataclass(frozen=True)
class CacheEntrySizes:
    """What one KV block and one recurrent state take, over all layers."""

    block_bytes: int  # of both kinds of attention layer together
    state_bytes: int
    window_block_bytes: int = 0  # the part of `block_bytes` that is for sliding-window layers
    sliding_window: int = 0

    @classmethod
    def of(cls, cache: CacheTensors) -> "CacheEntrySizes":
        return cls(
            block_bytes=sum(tensor[0].nbytes for tensor in cache.blocks + cache.window_blocks),
            window_block_bytes=sum(tensor[0].nbytes for tensor in cache.window_blocks),
            sliding_window=cache.sliding_window,
            state_bytes=sum(tensor[0].nbytes for tensor in cache.states),
        )

    def num_bytes(self, num_blocks: int, num_window_blocks: int) -> int:
        full_block_bytes = self.block_bytes - self.window_block_bytes
        return num_blocks * full_block_bytes + num_window_blocks * self.window_block_bytes


@dataclass(frozen=True)
class BlockCounts:
    num_blocks: int  # for the full-attention layers
    num_window_blocks: int


@dataclass(frozen=True)
class StateCacheSize:
    num_slots: int
    max_batch_size: int  # low enough to leave some of the slots for snapshots


def estimate_weight_bytes(config: ModelConfig, loader: WeightLoader) -> int:
    """A lower bound on the memory that this rank's weights take."""
    quant_type = loader.quantize or loader.checkpoint.quant_type
    bytes_per_weight: float
    if loader.backend.name == "reference":  # this backend converts every weight to its activations' type
        bytes_per_weight = loader.backend.dtype.itemsize
    elif quantized_bytes := loader.checkpoint.quantized_bytes():
        return quantized_bytes // loader.parallel_group.world_size
    elif quant_type:
        bytes_per_weight = MIN_BYTES_PER_QUANTIZED_WEIGHT[quant_type]
    elif loader.backend.name.startswith("cpu/") and loader.checkpoint.dtype.itemsize == 2:  # packed in 12 bits
        bytes_per_weight = 12 / 8
    else:
        bytes_per_weight = loader.checkpoint.dtype.itemsize
    num_weights = loader.checkpoint.num_weights() or config.num_weights()
    return int(num_weights * bytes_per_weight / loader.parallel_group.world_size)


def check_weights_fit(weight_bytes: int, free_bytes: int) -> None:
    if weight_bytes > free_bytes:
        raise NoRoomError(
            f"the model does not fit: this rank's weights take {_gib(weight_bytes)} and "
            f"{_gib(free_bytes)} is free for them. Raise --tensor-parallel or, on a GPU, "
            "--cuda-memory-fraction, or choose a smaller --dtype or --quantize"
        )


def count_blocks(
    *, block_bytes: int, free_bytes: int, default_bytes: int | None, max_seq_len: int, kv_cache_tokens: int | None
) -> int:
    """The size of the KV cache in blocks.

    Unless --kv-cache-tokens is given, the cache takes `default_bytes`, or more if one sequence of `max_seq_len` needs
    more, or less if less is free. With no `default_bytes` it takes all that is free.
    """
    max_blocks = free_bytes // block_bytes - 1  # one block is for padding rows
    if kv_cache_tokens:
        num_blocks = cdiv(kv_cache_tokens, BLOCK_SIZE)
    else:
        default_blocks = default_bytes // block_bytes if default_bytes else max_blocks
        wanted_blocks = max(default_blocks, cdiv(max_seq_len, BLOCK_SIZE))
        num_blocks = max(1, min(wanted_blocks, max_blocks))
    _check_blocks_fit(num_blocks, block_bytes=block_bytes, free_bytes=free_bytes)
    return num_blocks


def count_blocks_by_kind(
    entry_sizes: CacheEntrySizes,
    limits: BatchLimits,
    *,
    free_bytes: int,
    default_bytes: int | None,
    max_seq_len: int,
    kv_cache_tokens: int | None,
) -> BlockCounts:
    """As `count_blocks`. Sliding-window layers get as many blocks as the others, but no more than they can use."""
    count = partial(
        count_blocks,
        block_bytes=entry_sizes.block_bytes,
        free_bytes=free_bytes,
        default_bytes=default_bytes,
        max_seq_len=max_seq_len,
        kv_cache_tokens=kv_cache_tokens,
    )
    window_bytes = entry_sizes.window_block_bytes
    full_bytes = entry_sizes.block_bytes - window_bytes
    if not window_bytes:
        return BlockCounts(count(), num_window_blocks=0)

    window_len = entry_sizes.sliding_window + NUM_EXTRA_WINDOW_BLOCKS * BLOCK_SIZE
    if not full_bytes:
        num_window_blocks = count(max_seq_len=min(max_seq_len, window_len + limits.max_batch_tokens))
        # The scheduler still counts blocks for full attention. They take no memory here, so it gets plenty.
        num_unbacked_blocks = cdiv(max_seq_len, BLOCK_SIZE) + UNBACKED_BLOCKS_PER_WINDOW_BLOCK * num_window_blocks
        return BlockCounts(num_unbacked_blocks, num_window_blocks)

    batch_need = limits.max_batch_size * window_len + limits.max_batch_tokens
    max_window_blocks = cdiv(2 * batch_need, BLOCK_SIZE)  # as much again for cached prefixes
    max_window_bytes = (max_window_blocks + 1) * window_bytes
    fits_more_than_windows_use = free_bytes > (max_window_blocks + 1) * entry_sizes.block_bytes
    if fits_more_than_windows_use:
        default_full_bytes = default_bytes and max(
            default_bytes - max_window_bytes, default_bytes * full_bytes // entry_sizes.block_bytes
        )
        free_full_bytes = free_bytes - max_window_bytes
        num_blocks = count(block_bytes=full_bytes, free_bytes=free_full_bytes, default_bytes=default_full_bytes)
    else:
        num_blocks = count()
    return BlockCounts(num_blocks, min(num_blocks, max_window_blocks))


def size_state_cache(
    entry_sizes: CacheEntrySizes, free_bytes: int, *, max_batch_size: int, kv_cache_tokens: int | None
) -> StateCacheSize:
    """A hybrid model's state cache takes up to half of the free memory, or whatever --kv-cache-tokens leaves."""
    state_bytes = entry_sizes.state_bytes
    if not state_bytes:
        return StateCacheSize(num_slots=0, max_batch_size=max_batch_size)
    if kv_cache_tokens:
        num_blocks = cdiv(kv_cache_tokens, BLOCK_SIZE)
        _check_blocks_fit(num_blocks, block_bytes=entry_sizes.block_bytes, free_bytes=free_bytes)
        budget_bytes = free_bytes - (num_blocks + 1) * entry_sizes.block_bytes
        advice = "--kv-cache-tokens. Lower that, or raise"
    else:
        budget_bytes = free_bytes // 2
        advice = "the KV cache. Raise"

    max_slots = budget_bytes // state_bytes - 1  # one slot is for padding rows
    num_slots = min(2 * max_batch_size + NUM_EXTRA_SNAPSHOTS, max_slots)
    if num_slots < MIN_STATE_SLOTS:
        num_needed = MIN_STATE_SLOTS + 1
        raise NoRoomError(
            f"the state cache does not fit: it needs {num_needed} states, which take {_gib(num_needed * state_bytes)}, "
            f"and {_gib(budget_bytes)} is left beside the weights and {advice} --tensor-parallel or, "
            "on a GPU, --cuda-memory-fraction"
        )
    max_running = num_slots * 2 // 3  # at least a third of the slots stay for snapshots
    return StateCacheSize(num_slots, max_batch_size=min(max_batch_size, max_running))


def count_host_blocks(block_bytes: int, swap_space_gib: float) -> int:
    """The blocks of host memory for CPU offload."""
    swap_bytes = swap_space_gib * GIB
    free_bytes = free_memory()
    if swap_bytes > free_bytes:
        raise FatalError(f"--swap-space is {swap_space_gib:g} GiB, but the host has {_gib(free_bytes)} free")
    if 0 < swap_bytes < block_bytes:
        raise FatalError(f"--swap-space is {swap_space_gib:g} GiB, which holds no block of {block_bytes} bytes")
    return int(swap_bytes) // block_bytes


def _check_blocks_fit(num_blocks: int, block_bytes: int, free_bytes: int) -> None:
    if (num_blocks + 1) * block_bytes > free_bytes:  # one block is for padding rows
        raise NoRoomError(
            f"the KV cache does not fit: {num_blocks * BLOCK_SIZE} tokens take {_gib(num_blocks * block_bytes)}, "
            f"and the weights and the largest step leave {_gib(free_bytes)}. Lower --kv-cache-tokens or "
            "--max-batch-tokens, or raise --tensor-parallel or, on a GPU, --cuda-memory-fraction"
        )


def _gib(num_bytes: int) -> str:
    return f"{max(num_bytes, 0) / GIB:.2f} GiB"
