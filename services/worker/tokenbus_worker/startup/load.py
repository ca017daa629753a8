"""A worker's way from an open device to a warm runner. It is the same for every device."""

import time
from dataclasses import dataclass

from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.control import Capacity, RegisterRank, Welcome
from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_common.settings import ModelSource, WorkerSettings
from tokenbus_common.text.grammar import GrammarCompiler
from tokenbus_worker.backends.interface import Backend
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.distributed import ParallelGroup
from tokenbus_worker.runner.embedding import BATCH_TOKENS, Embedder
from tokenbus_worker.runner.model_runner import ModelRunner
from tokenbus_worker.startup.builder import ModelBuilder
from tokenbus_worker.startup.memory import GIB, count_blocks, count_host_blocks, count_states
from tokenbus_worker.startup.warmup import dummy_steps


@dataclass
class Loaded:
    welcome: Welcome
    runner: ModelRunner | Embedder
    offer: RegisterRank
    capacity: Capacity
    graph_sizes: list[int]


def load(
    welcome: Welcome, source: ModelSource, settings: WorkerSettings, device: Device, ranks: ParallelGroup
) -> Loaded:
    started, card = time.monotonic(), welcome.model
    if card.is_embedding_model:
        return _load_embedder(welcome, source, settings, device, ranks)
    assembly = ModelBuilder(welcome, source, settings, device, ranks)
    files, loader, backend = assembly.files, assembly.loader, assembly.loader.backend
    batch_size = welcome.settings.max_batch_size or device.batch_size
    batch_tokens = welcome.settings.max_batch_tokens or device.batch_tokens
    most_rows = max(batch_size, device.draft_rows) if settings.speculate else batch_size
    graph_sizes = _graph_sizes(settings, backend, ranks, min(most_rows, batch_tokens))
    runner = assembly.runner(batch_size, batch_tokens)

    def rehearse(lengths: list[int]) -> None:
        for step in dummy_steps(lengths, card.vocab_size, blocks=1):
            runner.launch(step).wait_result()
        runner.clear()

    runner.matchers = (
        GrammarCompiler(files, card) if card.eos_token_ids else None
    )  # now, so that no stream waits for it later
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
        num_blocks=blocks,
        max_batch_size=seats,
        max_batch_tokens=batch_tokens,
        num_host_blocks=count_host_blocks(block_bytes, settings.swap_space),
        num_state_slots=states,
        max_draft_tokens=settings.speculate,
        draft_rows=runner.speculation.rows if runner.speculation else 0,
    )
    runner.allocate(blocks, states, capacity.num_host_blocks)

    dtype = "+".join(filter(None, (str(loader.checkpoint.dtype).removeprefix("torch."), settings.quantize)))
    log.info(
        "loaded",
        device=str(device.place),
        backend=backend.name,
        dtype=dtype,
        threads=device.threads,
        kv_blocks=blocks,
        kv_tokens=blocks * BLOCK_SIZE,
        kv_gib=round(blocks * block_bytes / GIB, 2),
        full_length_requests=round(blocks * BLOCK_SIZE / card.max_total_tokens, 1),
        **{name: count for name, count in (("host_blocks", capacity.num_host_blocks), ("states", states)) if count},
        seconds=round(time.monotonic() - started, 1),
    )
    offer = RegisterRank(
        group=ranks.name,
        rank=ranks.rank,
        world_size=ranks.world_size,
        weights_digest="random" if card.random_weights else files.weights_digest(),
        numerics_id=f"{backend.name} {device.name} kv-{settings.kv_cache_dtype} {dtype} x{ranks.world_size}",
    )
    return Loaded(welcome, runner, offer, capacity, graph_sizes)


def _load_embedder(
    welcome: Welcome, source: ModelSource, settings: WorkerSettings, device: Device, ranks: ParallelGroup
) -> Loaded:
    card, shared, files = welcome.model, welcome.settings, ModelFiles.matching(welcome.model, source)
    unusable = {
        "--tensor-parallel": ranks.world_size > 1,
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
        num_blocks=batch_size * (card.max_total_tokens // BLOCK_SIZE + 2),  # there is no cache, so these never run out
        max_batch_size=batch_size,
        max_batch_tokens=shared.max_batch_tokens or max(device.batch_tokens, BATCH_TOKENS, card.max_input_tokens),
    )
    offer = RegisterRank(
        group=ranks.name, rank=0, world_size=1, weights_digest=files.weights_digest(), numerics_id=device.name
    )
    return Loaded(welcome, embedder, offer, capacity, [])


def _graph_sizes(settings: WorkerSettings, backend: Backend, ranks: ParallelGroup, most: int) -> list[int]:
    usual = backend.graph_sizes() if ranks.capturable else None
    if settings.cuda_graphs is None:
        sizes = usual or []
    else:
        sizes = [size for size in map(int, settings.cuda_graphs.split(",")) if size]
        if sizes and usual is None:
            obstacle = f"the {backend.name} backend" if ranks.capturable else "tensor parallelism over gloo"
            raise FatalError(f"--cuda-graphs cannot be used with {obstacle}")
    return sorted({min(size, most) for size in sizes})
