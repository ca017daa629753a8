"""Allocating a layer's KV cache in the layout of kernels/attention/kv_cache.h."""

from dataclasses import dataclass
from types import ModuleType

import torch

from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_worker.arithmetic import round_up
from tokenbus_worker.backends.cpu.arguments import Struct, address
from tokenbus_worker.backends.interface import HeadConfig, KVCache, KVCacheDtype
from tokenbus_worker.devices.interface import Device

# By the members of the kernels' KVCacheType.
STORAGE_DTYPES = {"FP16": torch.float16, "INT16": torch.int16, "INT8": torch.int8, "FP8": torch.uint8}


@dataclass(frozen=True, kw_only=True)
class CpuKVCache(KVCache):
    args: Struct  # the kernels' KVCacheArgs, which points into this cache's tensors


def kv_cache_type(kv_cache_dtype: KVCacheDtype, heads: HeadConfig, rounds_products: bool) -> str:
    """The member of the kernels' KVCacheType. Only with INT16 is attention computed in integers."""
    if kv_cache_dtype == "auto":
        # In int16, keys and values have unlike scales, so one copy cannot serve as both.
        return "INT16" if rounds_products and not heads.is_latent else "FP16"
    return kv_cache_dtype.upper()


def allocate_kv_cache(
    kernels: ModuleType, device: Device, num_blocks: int, heads: HeadConfig, cache_type: str
) -> CpuKVCache:
    padded_head_dim = round_up(heads.head_dim, kernels.PANEL_WIDTH)
    shape = (num_blocks, heads.num_kv_heads, BLOCK_SIZE * padded_head_dim)
    keys = device.zeros(shape, STORAGE_DTYPES[cache_type])
    values = keys if heads.is_latent else device.zeros(shape, STORAGE_DTYPES[cache_type])
    scales = None
    if cache_type != "FP16":
        scales = device.zeros((num_blocks, heads.num_kv_heads, 2, BLOCK_SIZE), torch.float32)
    args = kernels.KVCacheArgs(
        type=kernels.KVCacheType[cache_type],
        keys=keys.data_ptr(),
        values=values.data_ptr(),
        scales=address(scales),
        num_heads=heads.num_heads,
        num_kv_heads=heads.num_kv_heads,
        head_dim=heads.head_dim,
    )
    return CpuKVCache(keys=keys, values=values, heads=heads, scales=scales, args=args)
