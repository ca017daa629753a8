"""Allocating a layer's KV cache in the layout of kernels/attention/kv_cache.h."""

from dataclasses import dataclass
from types import ModuleType

import torch

from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_worker.arithmetic import round_up
from tokenbus_worker.backends.cpu.arguments import Struct, address
from tokenbus_worker.backends.interface import HeadConfig, KVCache, KVCacheDtype
from tokenbus_worker.devices.interface import Device

STORAGE_DTYPES = {"auto": torch.float16, "int8": torch.int8, "fp8": torch.uint8}
KV_CACHE_TYPES = {"auto": "FP16", "int8": "INT8", "fp8": "FP8"}  # members of the kernels' KVCacheType


@dataclass(frozen=True, kw_only=True)
class CpuKVCache(KVCache):
    args: Struct  # the kernels' KVCacheArgs, which points into this cache's tensors


def allocate_kv_cache(
    kernels: ModuleType, device: Device, num_blocks: int, heads: HeadConfig, kv_cache_dtype: KVCacheDtype
) -> CpuKVCache:
    padded_head_dim = round_up(heads.head_dim, kernels.PANEL_WIDTH)
    shape = (num_blocks, heads.num_kv_heads, BLOCK_SIZE * padded_head_dim)
    keys = device.zeros(shape, STORAGE_DTYPES[kv_cache_dtype])
    values = device.zeros(shape, STORAGE_DTYPES[kv_cache_dtype])
    scales = None
    if kv_cache_dtype != "auto":
        scales = device.zeros((num_blocks, heads.num_kv_heads, 2, BLOCK_SIZE), torch.float32)
    args = kernels.KVCacheArgs(
        type=kernels.KVCacheType[KV_CACHE_TYPES[kv_cache_dtype]],
        keys=keys.data_ptr(),
        values=values.data_ptr(),
        scales=address(scales),
        num_heads=heads.num_heads,
        num_kv_heads=heads.num_kv_heads,
        head_dim=heads.head_dim,
    )
    return CpuKVCache(keys=keys, values=values, heads=heads, scales=scales, args=args)
