"""The limits of a step and the sizes of graphs, from the flags and the device's defaults."""

from dataclasses import dataclass

from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.control import Welcome
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.backends.interface import Backend
from tokenbus_worker.batching.graphs import GraphSizes
from tokenbus_worker.startup.context import WorkerContext

MIN_DEFAULT_EMBEDDING_TOKENS = 2048  # a smaller step of an embedding model is not worth its overhead


@dataclass(frozen=True)
class BatchLimits:
    max_batch_size: int
    max_batch_tokens: int
    max_spec_step_tokens: int  # draft tokens fill a step up to this size


def resolve_batch_limits(welcome: Welcome, context: WorkerContext) -> BatchLimits:
    device = context.device
    default_tokens = device.batch_tokens
    if welcome.model.is_embedding_model:
        default_tokens = max(default_tokens, MIN_DEFAULT_EMBEDDING_TOKENS, welcome.model.max_input_tokens)
    max_batch_tokens = welcome.settings.max_batch_tokens or default_tokens
    return BatchLimits(
        max_batch_size=welcome.settings.max_batch_size or device.batch_size,
        max_batch_tokens=max_batch_tokens,
        max_spec_step_tokens=min(device.draft_rows, max_batch_tokens),
    )


def requested_graph_sizes(settings: WorkerSettings) -> list[int]:
    """The sizes that --cuda-graphs lists. The flag's 0 stands for none."""
    if settings.cuda_graphs is None:
        return []
    return [size for size in map(int, settings.cuda_graphs.split(",")) if size]


def resolve_graph_sizes(context: WorkerContext, backend: Backend) -> GraphSizes:
    decode_sizes = _resolve_decode_sizes(context, backend)
    requested_tokens = context.settings.cuda_graph_tokens
    if not decode_sizes or not backend.takes_empty_sequences:
        if requested_tokens:
            raise FatalError("--cuda-graph-tokens needs the triton backend, with some --cuda-graphs")
        return GraphSizes(decode_sizes)
    max_mixed_tokens = context.device.mixed_graph_tokens if requested_tokens is None else requested_tokens
    return GraphSizes(decode_sizes, max_mixed_tokens)


def _resolve_decode_sizes(context: WorkerContext, backend: Backend) -> list[int]:
    """The batch sizes at which to capture decoding: those of --cuda-graphs, or else the backend's own."""
    if context.parallel_group.capturable:
        default_sizes = backend.graph_sizes()
        obstacle = f"the {backend.name} backend"
    else:
        default_sizes = None
        obstacle = "tensor parallelism over gloo"
    if context.settings.cuda_graphs is None:
        return default_sizes or []
    sizes = requested_graph_sizes(context.settings)
    if sizes and default_sizes is None:
        raise FatalError(f"--cuda-graphs cannot be used with {obstacle}")
    return sorted(set(sizes))


def clamp_graph_sizes(sizes: GraphSizes, limits: BatchLimits) -> GraphSizes:
    """The same with no graph above the largest step of its kind."""
    max_decode_tokens = max(limits.max_batch_size, limits.max_spec_step_tokens)
    max_size = min(max_decode_tokens, limits.max_batch_tokens)
    return GraphSizes(
        decode=sorted({min(size, max_size) for size in sizes.decode}),
        max_mixed_tokens=min(sizes.max_mixed_tokens, limits.max_batch_tokens),
    )
