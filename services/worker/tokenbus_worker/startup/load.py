"""Loading a model, the same way on every device: build the runner, warm up, profile memory, allocate the KV cache."""

import time
from dataclasses import dataclass

from tokenbus_common.logs import log
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.opening import open_served_files
from tokenbus_common.protocol.control import Capacity, RegisterRank, Welcome
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_common.settings import Phase
from tokenbus_common.text.grammars.compiler import GrammarCompiler
from tokenbus_worker.arithmetic import GIB
from tokenbus_worker.batching.graphs import GraphSizes
from tokenbus_worker.layers.interface import CacheSizes
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.lora_slots import LoraSlots
from tokenbus_worker.runner.embedding.runner import EmbeddingRunner
from tokenbus_worker.runner.model_runner import ModelRunner
from tokenbus_worker.startup.builder import ModelBuilder
from tokenbus_worker.startup.conflicts import check_embedding_settings
from tokenbus_worker.startup.context import WorkerContext
from tokenbus_worker.startup.embedding import build_embedding_runner
from tokenbus_worker.startup.kernel_version import KERNEL_VERSION
from tokenbus_worker.startup.kv_format import exact_version, kv_format
from tokenbus_worker.startup.limits import BatchLimits, clamp_graph_sizes, resolve_batch_limits, resolve_graph_sizes
from tokenbus_worker.startup.memory import CacheEntrySizes, count_blocks_by_kind, count_host_blocks, size_state_cache
from tokenbus_worker.startup.memory_profile import run_memory_profile
from tokenbus_worker.startup.origin import ModelOrigin, hash_model_files
from tokenbus_worker.startup.vision import LARGEST_IMAGE_SIDE, add_vision, encode_blank_image
from tokenbus_worker.startup.warmup import warm_up, warm_up_encoder, warm_up_images
from tokenbus_worker.vision.encoder import ImageEncoder


@dataclass
class LoadedModel:
    origin: ModelOrigin
    runner: ModelRunner | EmbeddingRunner
    registration: RegisterRank
    graph_sizes: GraphSizes  # before the batch limits clamp them
    welcome: Welcome  # the latest
    capacity: Capacity  # under the latest welcome's limits
    lora_slots: LoraSlots | None = None
    image_encoder: ImageEncoder | None = None
    exact_version: str = ""  # of the weights, for a worker with a disk cache


def load_model(welcome: Welcome, context: WorkerContext) -> LoadedModel:
    if welcome.model.is_embedding_model:
        return _load_embedding_model(welcome, context)
    return _load_generative_model(welcome, context)


def _load_generative_model(welcome: Welcome, context: WorkerContext) -> LoadedModel:
    start_time = time.monotonic()
    model_info = welcome.model
    builder = ModelBuilder(welcome, context)
    limits = resolve_batch_limits(welcome, context)
    graph_sizes = resolve_graph_sizes(context, builder.loader.backend)
    runner = builder.build_runner(limits)
    runner.grammar_compiler = build_grammar_compiler(builder.files, model_info)

    image_encoder = None
    if model_info.max_images:
        image_encoder = add_vision(runner, builder, model_info, context)

    # The smallest cache shows what a block and a state take, and is enough for the dummy steps.
    entry_sizes = CacheEntrySizes.of(
        runner.allocate_cache(CacheSizes(num_blocks=1, num_window_blocks=1, num_state_slots=1))
    )
    warm_up(runner, model_info, limits, context.device)
    if image_encoder:
        warm_up_images(runner, image_encoder, builder.files.required_vision_config(), context.device)
    largest_graphs = clamp_graph_sizes(graph_sizes, limits)

    def run_largest_work() -> None:
        run_memory_profile(runner, model_info, limits, largest_graphs)
        if image_encoder:
            encode_blank_image(image_encoder, LARGEST_IMAGE_SIDE)

    free_bytes = context.device.room(run_largest_work)
    free_bytes -= context.parallel_group.reserved_bytes
    capacity = _plan_capacity(model_info, context, limits, entry_sizes, free_bytes)
    if builder.max_draft_tokens:
        drafts = {"max_draft_tokens": builder.max_draft_tokens, "draft_rows": limits.max_spec_step_tokens}
        capacity = capacity.model_copy(update=drafts)
    if image_encoder:
        images = {
            "num_image_tokens": min(model_info.max_total_tokens, capacity.num_blocks * BLOCK_SIZE),
            "two_way_image_tokens": builder.files.required_vision_config().two_way_image_tokens,
        }
        capacity = capacity.model_copy(update=images)
    cache_sizes = CacheSizes(capacity.num_blocks, capacity.num_window_blocks, capacity.num_state_slots)
    runner.allocate_cache(cache_sizes, capacity.num_host_blocks)

    _log_loaded(builder.loader, capacity, entry_sizes, seconds=time.monotonic() - start_time)
    registration = _registration(
        context,
        weights_digest="random" if model_info.random_weights else builder.files.weights_digest(),
        numerics_id=_numerics_id(builder.loader),
        group_settings=builder.group_settings(),
        phase=context.settings.phase,
    )
    origin = ModelOrigin(welcome, capacity, hash_model_files(builder.files), builder.config.rope_depends_on_length)
    registration = registration.model_copy(update={"kv_format": kv_format(origin, registration)})
    loaded = LoadedModel(origin, runner, registration, graph_sizes, welcome, capacity, builder.loader.lora_slots)
    loaded.image_encoder = image_encoder
    if context.settings.disk_cache and not model_info.random_weights:
        loaded.exact_version = " ".join(exact_version(files) for files in builder.all_files())
    return loaded


def _load_embedding_model(welcome: Welcome, context: WorkerContext) -> LoadedModel:
    device = context.device
    files = open_served_files(welcome.model, context.source)
    check_embedding_settings(welcome, context)
    runner, runs_on = build_embedding_runner(files, welcome.model, context)
    if runs_on == "triton":  # Nothing else compiles.
        warm_up_encoder(runner, welcome.model, resolve_batch_limits(welcome, context), device)
    log.info("loaded", device=str(device.place), backend=runs_on, threads=device.threads)

    capacity = embedding_capacity(welcome, context)
    numerics_id = f"{device.name} {KERNEL_VERSION}"
    # An embedding model runs on one rank, so there is no other rank to agree with.
    registration = _registration(context, files.weights_digest(), numerics_id, group_settings={})
    origin = ModelOrigin(welcome, capacity, hash_model_files(files))
    return LoadedModel(
        origin, runner, registration, graph_sizes=GraphSizes(decode=[]), welcome=welcome, capacity=capacity
    )


def build_grammar_compiler(files: ModelFiles, model_info: ModelInfo) -> GrammarCompiler | None:
    """Built before the worker is ready, so that no stream waits for it. A model with no EOS token takes no grammar."""
    return GrammarCompiler(files, model_info) if model_info.eos_token_ids else None


def embedding_capacity(welcome: Welcome, context: WorkerContext) -> Capacity:
    limits = resolve_batch_limits(welcome, context)
    # There is no KV cache, but the scheduler counts blocks. It gets so many that they never run out.
    max_blocks_per_seq = welcome.model.max_total_tokens // BLOCK_SIZE + 2
    return Capacity(
        num_blocks=limits.max_batch_size * max_blocks_per_seq,
        max_batch_size=limits.max_batch_size,
        max_batch_tokens=limits.max_batch_tokens,
    )


def _plan_capacity(
    model_info: ModelInfo, context: WorkerContext, limits: BatchLimits, entry_sizes: CacheEntrySizes, free_bytes: int
) -> Capacity:
    """Divide the free memory between the state cache and the KV cache."""
    settings = context.settings
    state_cache = size_state_cache(
        entry_sizes, free_bytes, max_batch_size=limits.max_batch_size, kv_cache_tokens=settings.kv_cache_tokens
    )
    state_cache_bytes = (state_cache.num_slots + 1) * entry_sizes.state_bytes  # one slot is for padding rows
    counts = count_blocks_by_kind(
        entry_sizes,
        limits,
        free_bytes=free_bytes - state_cache_bytes,
        default_bytes=context.device.usual_cache_bytes,
        max_seq_len=model_info.max_total_tokens,
        kv_cache_tokens=settings.kv_cache_tokens,
    )
    return Capacity(
        num_blocks=counts.num_blocks,
        num_window_blocks=counts.num_window_blocks,
        sliding_window=entry_sizes.sliding_window,
        has_full_attention=entry_sizes.block_bytes > entry_sizes.window_block_bytes,
        max_batch_size=state_cache.max_batch_size,
        max_batch_tokens=limits.max_batch_tokens,
        num_host_blocks=count_host_blocks(entry_sizes.block_bytes, settings.swap_space),
        num_state_slots=state_cache.num_slots,
    )


def _registration(
    context: WorkerContext, weights_digest: str, numerics_id: str, group_settings: dict[str, str], phase: Phase = "both"
) -> RegisterRank:
    parallel_group = context.parallel_group
    return RegisterRank(
        group=parallel_group.name,
        rank=parallel_group.rank,
        world_size=parallel_group.world_size,
        weights_digest=weights_digest,
        numerics_id=numerics_id,
        group_settings=group_settings,
        phase=phase,
    )


def _numerics_id(loader: WeightLoader) -> str:
    """Everything that decides the bits of a result."""
    invariance = "invariant" if loader.backend.is_batch_invariant else "variant"
    hardware = f"{loader.backend.name} batch-{invariance} {loader.device.name} {KERNEL_VERSION}"
    return f"{hardware} kv-{loader.kv_cache_dtype} {_weight_type(loader)} x{loader.parallel_group.world_size}"


def _weight_type(loader: WeightLoader) -> str:
    """Such as "bfloat16" or "bfloat16+int4"."""
    dtype = str(loader.checkpoint.dtype).removeprefix("torch.")
    return f"{dtype}+{loader.quantize}" if loader.quantize else dtype


def _log_loaded(loader: WeightLoader, capacity: Capacity, entry_sizes: CacheEntrySizes, seconds: float) -> None:
    num_blocks = capacity.num_blocks if capacity.has_full_attention else capacity.num_window_blocks
    num_kv_tokens = num_blocks * BLOCK_SIZE
    tokens_per_request = loader.max_seq_len if capacity.has_full_attention else capacity.sliding_window
    other_caches = {
        "window_blocks": capacity.num_window_blocks,
        "host_blocks": capacity.num_host_blocks,
        "states": capacity.num_state_slots,
    }
    log.info(
        "loaded",
        device=str(loader.device.place),
        backend=loader.backend.name,
        dtype=_weight_type(loader),
        threads=loader.device.threads,
        kv_blocks=num_blocks,
        kv_tokens=num_kv_tokens,
        kv_gib=round(entry_sizes.num_bytes(capacity.num_blocks, capacity.num_window_blocks) / GIB, 2),
        full_length_requests=round(num_kv_tokens / tokens_per_request, 1),
        **{name: size for name, size in other_caches.items() if size},
        seconds=round(seconds, 1),
    )
