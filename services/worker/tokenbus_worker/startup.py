"""A worker's way from an open device to a warm runner. It is the same for every device."""

import time
from dataclasses import dataclass

import torch

from tokenbus_common.errors import FatalError
from tokenbus_common.grammar import Matchers
from tokenbus_common.logs import log
from tokenbus_common.messages import BLOCK_TOKENS, Capacity, Offer, Welcome
from tokenbus_common.model_files import ModelFiles
from tokenbus_common.settings import ModelSource, WorkerSettings
from tokenbus_worker.backends import open_backend
from tokenbus_worker.backends.interface import Backend
from tokenbus_worker.checkpoint import Checkpoint, RandomCheckpoint, SafetensorsCheckpoint
from tokenbus_worker.config import Config
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.embedder import BATCH_TOKENS, Embedder
from tokenbus_worker.loader import Loader
from tokenbus_worker.models import read_family
from tokenbus_worker.ranks import Ranks
from tokenbus_worker.rehearsal import rehearsal
from tokenbus_worker.runner import Runner
from tokenbus_worker.selfcheck import check_kernels
from tokenbus_worker.sizing import GIB, check_weights_fit, count_blocks


@dataclass
class Loaded:
    welcome: Welcome
    runner: Runner | Embedder
    offer: Offer
    capacity: Capacity
    graph_sizes: list[int]


def load(
    welcome: Welcome, files: ModelFiles, settings: WorkerSettings, device: Device, ranks: Ranks, source: ModelSource
) -> Loaded:
    if welcome.model.embeds:
        return _load_embedder(welcome, files, settings, device, ranks)
    started, card, family = time.monotonic(), welcome.model, read_family(files)
    checkpoint = _checkpoint(files, family, settings, device, card.random_weights)
    backend = open_backend(
        "reference" if settings.disable_custom_kernels else settings.backend, device, checkpoint.dtype
    )
    loader = Loader(checkpoint, backend, ranks, device.place, card.max_total_tokens)
    batch_size = welcome.settings.max_batch_size or device.batch_size
    batch_tokens = welcome.settings.max_batch_tokens or device.batch_tokens
    graph_sizes = _graph_sizes(settings, backend, ranks, min(batch_size, batch_tokens))
    check_weights_fit(family.count_weights() * checkpoint.dtype.itemsize // ranks.size, device.room())
    if backend.name != "reference":
        check_kernels(family, device, loader)
    runner = Runner(device, loader, family.build(loader), batch_size)

    def rehearse(lengths: list[int]) -> None:
        for step in rehearsal(lengths, card.vocabulary, blocks=1):
            runner.launch(step).land()
        runner.clear()

    runner.matchers = Matchers(files, card) if card.end_tokens else None  # now, so that no stream waits for it later
    runner.allocate(1)
    block_bytes = sum(cache.keys[0].nbytes + cache.values[0].nbytes for cache in runner.caches)
    rehearse([2])
    each = min(card.max_total_tokens - 1, -(-batch_tokens // batch_size) + 1)
    room = device.room(lambda: rehearse([max(2, each)] * batch_size))
    blocks = count_blocks(block_bytes, room, device.usual_cache_bytes, card.max_total_tokens, settings.kv_cache_tokens)
    runner.allocate(blocks)

    dtype = str(checkpoint.dtype).removeprefix("torch.")
    log.info(
        "loaded",
        device=str(device.place),
        backend=backend.name,
        dtype=dtype,
        threads=device.threads,
        kv_blocks=blocks,
        kv_tokens=blocks * BLOCK_TOKENS,
        kv_gib=round(blocks * block_bytes / GIB, 2),
        full_length_requests=round(blocks * BLOCK_TOKENS / card.max_total_tokens, 1),
        seconds=round(time.monotonic() - started, 1),
    )
    offer = Offer(
        group=ranks.group,
        rank=ranks.rank,
        ranks=ranks.size,
        weights="random" if card.random_weights else files.weights_digest(),
        arithmetic=f"{backend.name} {device.name} {dtype} x{ranks.size}",
    )
    capacity = Capacity(blocks=blocks, batch_size=batch_size, batch_tokens=batch_tokens)
    return Loaded(welcome, runner, offer, capacity, graph_sizes)


def _load_embedder(
    welcome: Welcome, files: ModelFiles, settings: WorkerSettings, device: Device, ranks: Ranks
) -> Loaded:
    card, shared = welcome.model, welcome.settings
    unusable = {
        "--tensor-parallel": ranks.size > 1,
        "--load-format random": card.random_weights,
        "--backend": settings.backend not in (None, "reference"),
        "--kv-cache-tokens": settings.kv_cache_tokens,
        "--cuda-graphs": settings.cuda_graphs,
        "so small a --max-batch-tokens": (shared.max_batch_tokens or card.max_input_tokens) < card.max_input_tokens,
    }
    if flags := [flag for flag, given in unusable.items() if given]:
        raise FatalError(f"{flags[0]} cannot be used with an embedding model")
    embedder, batch_size = Embedder(files, device, settings.dtype), shared.max_batch_size or device.batch_size
    log.info("loaded", device=str(device.place), threads=device.threads)
    capacity = Capacity(
        blocks=batch_size * (card.max_total_tokens // BLOCK_TOKENS + 2),  # there is no cache, so these never run out
        batch_size=batch_size,
        batch_tokens=shared.max_batch_tokens or max(device.batch_tokens, BATCH_TOKENS, card.max_input_tokens),
    )
    offer = Offer(group=ranks.group, rank=0, ranks=1, weights=files.weights_digest(), arithmetic=device.name)
    return Loaded(welcome, embedder, offer, capacity, [])


def _checkpoint(
    files: ModelFiles, config: Config, settings: WorkerSettings, device: Device, random: bool
) -> Checkpoint:
    dtype = None if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if random:
        named = {"float16": torch.float16, "float32": torch.float32}.get(config.dtype, torch.bfloat16)
        return RandomCheckpoint(dtype or named, device.place)
    return SafetensorsCheckpoint(files.weight_files(), dtype)


def _graph_sizes(settings: WorkerSettings, backend: Backend, ranks: Ranks, most: int) -> list[int]:
    usual = backend.graph_sizes() if ranks.capturable else None
    if settings.cuda_graphs is None:
        sizes = usual or []
    else:
        sizes = [size for size in map(int, settings.cuda_graphs.split(",")) if size]
        if sizes and usual is None:
            obstacle = f"the {backend.name} backend" if ranks.capturable else "tensor parallelism over gloo"
            raise FatalError(f"--cuda-graphs cannot be used with {obstacle}")
    return sorted({min(size, most) for size in sizes})
