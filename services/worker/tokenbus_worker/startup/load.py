"""A worker's way from an open device to a warm runner. It is the same for every device."""

import time
from dataclasses import dataclass

from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.control import Capacity, Offer, Welcome
from tokenbus_common.protocol.steps import BLOCK_TOKENS
from tokenbus_common.settings import ModelSource, WorkerSettings
from tokenbus_common.text.grammar import Matchers
from tokenbus_worker.backends.interface import Backend
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.distributed import Ranks
from tokenbus_worker.runner.embedding import BATCH_TOKENS, Embedder
from tokenbus_worker.runner.model_runner import Runner
from tokenbus_worker.startup.builder import Assembly
from tokenbus_worker.startup.memory import GIB, count_blocks, count_host_blocks, count_states
from tokenbus_worker.startup.warmup import rehearsal


@dataclass
class Loaded:
    welcome: Welcome
    runner: Runner | Embedder
    offer: Offer
    capacity: Capacity
    graph_sizes: list[int]


def load(welcome: Welcome, source: ModelSource, settings: WorkerSettings, device: Device, ranks: Ranks) -> Loaded:
    started, card = time.monotonic(), welcome.model
    if card.embeds:
        return _load_embedder(welcome, source, settings, device, ranks)
    assembly = Assembly(welcome, source, settings, device, ranks)
    files, loader, backend = assembly.files, assembly.loader, assembly.loader.backend
    batch_size = welcome.settings.max_batch_size or device.batch_size
    batch_tokens = welcome.settings.max_batch_tokens or device.batch_tokens
    most_rows = max(batch_size, device.draft_rows) if settings.speculate else batch_size
    graph_sizes = _graph_sizes(settings, backend, ranks, min(most_rows, batch_tokens))
    runner = assembly.runner(batch_size, batch_tokens)

    def rehearse(lengths: list[int]) -> None:
        for step in rehearsal(lengths, card.vocabulary, blocks=1):
            runner.launch(step).land()
        runner.clear()

    runner.matchers = Matchers(files, card) if card.end_tokens else None  # now, so that no stream waits for it later
    memory = runner.allocate(1, 1)
    block_bytes, state_bytes = (sum(each[0].nbytes for each in part) for part in (memory.blocks, memory.states))
    for rows in (2, 40):  # some kernels have one form for few rows and another for many
        rehearse([max(2, min(rows, card.max_total_tokens - 1))])
    each = min(card.max_total_tokens - 1, -(-batch_tokens // batch_size) + 1)
    room = device.room(lambda: rehearse([max(2, each)] * batch_size))
    states, seats = count_states(block_bytes, state_bytes, room, batch_size, settings.kv_cache_tokens)
    room -= (states + 1) * state_bytes
    blocks = count_blocks(block_bytes, room, device.usual_cache_bytes, card.max_total_tokens, settings.kv_cache_tokens)
    capacity = Capacity(
        blocks=blocks,
        batch_size=seats,
        batch_tokens=batch_tokens,
        host_blocks=count_host_blocks(block_bytes, settings.swap_space),
        states=states,
        drafts=settings.speculate,
        draft_rows=runner.speculation.rows if runner.speculation else 0,
    )
    runner.allocate(blocks, states, capacity.host_blocks)

    dtype = "+".join(filter(None, (str(loader.checkpoint.dtype).removeprefix("torch."), settings.quantize)))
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
        **{name: count for name in ("host_blocks", "states") if (count := getattr(capacity, name))},
        seconds=round(time.monotonic() - started, 1),
    )
    offer = Offer(
        group=ranks.group,
        rank=ranks.rank,
        ranks=ranks.size,
        weights="random" if card.random_weights else files.weights_digest(),
        arithmetic=f"{backend.name} {device.name} kv-{settings.kv_cache_dtype} {dtype} x{ranks.size}",
    )
    return Loaded(welcome, runner, offer, capacity, graph_sizes)


def _load_embedder(
    welcome: Welcome, source: ModelSource, settings: WorkerSettings, device: Device, ranks: Ranks
) -> Loaded:
    card, shared, files = welcome.model, welcome.settings, ModelFiles.matching(welcome.model, source)
    unusable = {
        "--tensor-parallel": ranks.size > 1,
        "--load-format random": card.random_weights,
        "--backend": settings.backend not in (None, "reference"),
        "--kv-cache-tokens": settings.kv_cache_tokens,
        "--cuda-graphs": settings.cuda_graphs,
        "--quantize": settings.quantize,
        "--kv-cache-dtype": settings.kv_cache_dtype != "auto",
        "--swap-space": settings.swap_space,
        "--speculate": settings.speculate,
        "so small a --max-batch-tokens": (shared.max_batch_tokens or card.max_input_tokens) < card.max_input_tokens,
    }
    if flags := [flag for flag, given in unusable.items() if given]:
        raise FatalError(f"{flags[0]} cannot be used with an embedding model")
    embedder = Embedder(files, device, settings.dtype, source.trust_remote_code)
    batch_size = shared.max_batch_size or device.batch_size
    log.info("loaded", device=str(device.place), threads=device.threads)
    capacity = Capacity(
        blocks=batch_size * (card.max_total_tokens // BLOCK_TOKENS + 2),  # there is no cache, so these never run out
        batch_size=batch_size,
        batch_tokens=shared.max_batch_tokens or max(device.batch_tokens, BATCH_TOKENS, card.max_input_tokens),
    )
    offer = Offer(group=ranks.group, rank=0, ranks=1, weights=files.weights_digest(), arithmetic=device.name)
    return Loaded(welcome, embedder, offer, capacity, [])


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
