"""The Backend over the C++ kernels. Activations are fp32, and the KV cache has 16 or 8 bits.

bf16 and fp16 weights are rounded to 12-bit integers, and fp32 weights keep their values.
A row gives the same bits alone and in any batch, with any number of threads.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_worker.arithmetic import round_up
from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.cpu.arguments import ArgumentBuilder, Struct, address
from tokenbus_worker.backends.cpu.extension import instruction_sets, load_kernels
from tokenbus_worker.backends.cpu.kv_cache import CpuKVCache, allocate_kv_cache, kv_cache_type
from tokenbus_worker.backends.cpu.memory import ActivationPool
from tokenbus_worker.backends.cpu.packing import CpuMatrix, WeightPacker
from tokenbus_worker.backends.interface import (
    Activation,
    AttentionParams,
    Backend,
    DeltaNetParams,
    Forward,
    HeadConfig,
    KVCache,
    KVCacheDtype,
    Matrix,
    NormParams,
    RopeParams,
    RoutingParams,
    ScanParams,
)
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.weights.quantization.weight import Weight


class CpuBackend(Backend):
    """`instruction_set` is one of `instruction_sets()`, and by default the fastest.

    With `has_precise_inputs`, quantized weights of few bits meet inputs of 16 bits, and not of 8. Attention is then
    computed in fp32, and not in 16-bit integers.
    """

    dtype = torch.float32
    is_batch_invariant = True
    max_mixed_graph_rows = 512  # above this, Python's overhead is negligible and a graph gains nothing

    def __init__(self, device: Device, instruction_set: str | None = None, has_precise_inputs: bool = False) -> None:
        if device.place.type != "cpu":
            raise FatalError(f"the cpu backend cannot run on {device.place}")
        instruction_set = instruction_set or instruction_sets()[0]
        self.name = f"cpu/{instruction_set}"
        self.rounds_products = not has_precise_inputs
        self._device = device
        self._kernels = load_kernels(instruction_set)
        self._engine = self._kernels.Engine(num_threads=device.threads)
        self._args = ArgumentBuilder(self._kernels)
        self._packer = WeightPacker(self._kernels, self._engine, has_precise_inputs)
        self.serializer = self._packer
        self._activations = ActivationPool()
        # torch's threads spin after each of its operations, which would take cores from the kernels.
        torch.set_num_threads(1)

    def pack_matrix(self, weight: Weight, bias: Tensor | None) -> Matrix:
        return self._packer.pack([weight], bias)

    def pack_stack(self, weights: Sequence[Weight]) -> Matrix:
        return self._packer.pack(weights, bias=None)

    def write_matrix(self, stack: Matrix, index: int, weight: Tensor) -> None:
        assert isinstance(stack, CpuMatrix)
        self._packer.write(stack, index, weight)

    def allocate_kv_cache(self, num_blocks: int, heads: HeadConfig, kv_cache_dtype: KVCacheDtype) -> KVCache:
        cache_type = kv_cache_type(kv_cache_dtype, heads, self.rounds_products)
        return allocate_kv_cache(self._kernels, self._device, num_blocks, heads, cache_type)

    def gather_token_ids(self, batch: Batch) -> Tensor:
        token_ids = self._allocate_ids(batch.num_tokens)
        self._engine.gather_token_ids(batch=self._args.batch(batch), token_ids=token_ids.data_ptr())
        return token_ids

    def embed(self, indices: Tensor, matrix: Matrix, first_index: int = 0, scale: float = 1.0) -> Tensor:
        assert isinstance(matrix, CpuMatrix)
        num_rows = len(indices)
        out = self._activations.allocate(num_rows, matrix.in_features)
        self._engine.embed(
            indices=indices.data_ptr(),
            num_rows=num_rows,
            matrix=matrix.args,
            first_index=first_index,
            end_index=first_index + matrix.out_features,
            scale=scale,
            out=self._args.rows(out),
        )
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        assert isinstance(matrix, CpuMatrix)
        num_rows = x.shape[0]
        out = self._activations.allocate(num_rows, matrix.padded_out_features)
        self._engine.linear(x=self._args.rows(x), num_rows=num_rows, matrix=matrix.args, out=self._args.rows(out))
        if matrix.padded_out_features == matrix.out_features:
            return out
        return out[:, : matrix.out_features]

    def grouped_linear(self, x: Tensor, stack: Matrix, matrix_ids: Tensor) -> Tensor:
        assert isinstance(stack, CpuMatrix)
        out = self._activations.allocate(len(matrix_ids), stack.padded_out_features)
        self._launch_grouped_linear(x, stack.args, matrix_ids, self._args.rows(out))
        return out[:, : stack.out_features]

    def fused_linear(self, x: Tensor, parts: Sequence[Matrix]) -> Tensor:
        if len(parts) == 1:
            return self.linear(x, parts[0])
        out, destinations = self._allocate_side_by_side(len(x), parts)
        for matrix, destination in destinations:
            self._engine.linear(x=self._args.rows(x), num_rows=len(x), matrix=matrix, out=destination)
        return out

    def fused_grouped_linear(self, x: Tensor, parts: Sequence[Matrix], matrix_ids: Tensor) -> Tensor:
        if len(parts) == 1:
            return self.grouped_linear(x, parts[0], matrix_ids)
        out, destinations = self._allocate_side_by_side(len(matrix_ids), parts)
        for stack, destination in destinations:
            self._launch_grouped_linear(x, stack, matrix_ids, destination)
        return out

    def _launch_grouped_linear(self, x: Tensor, stack: Struct, matrix_ids: Tensor, out: Struct) -> None:
        num_rows = len(matrix_ids)
        self._engine.grouped_linear(
            x=self._args.rows(x),
            top_k=num_rows // len(x),
            matrix_indices=matrix_ids.data_ptr(),
            num_rows=num_rows,
            stack=stack,
            out=out,
        )

    def _allocate_side_by_side(
        self, num_rows: int, parts: Sequence[Matrix]
    ) -> tuple[Tensor, list[tuple[Struct, Struct]]]:
        """One output for all parts, and each part with its columns. A part overwrites the padding of the one before."""
        width = sum(part.out_features for part in parts)
        block_n = self._kernels.BLOCK_N
        out = self._activations.allocate(num_rows, round_up(width, block_n) + block_n)
        destinations = []
        offset = 0
        for part in parts:
            assert isinstance(part, CpuMatrix)
            destinations.append((part.args, self._args.rows(out[:, offset:])))
            offset += part.out_features
        return out[:, :width], destinations

    def head_matrix_ids(self, batch: Batch, num_heads: int, by_adapter: bool) -> Tensor:
        ids = self._allocate_ids(batch.num_tokens * num_heads)
        self._engine.head_matrix_ids(
            adapter_indices=address(batch.adapter_indices if by_adapter else None),
            num_rows=batch.num_tokens,
            num_heads=num_heads,
            ids=ids.data_ptr(),
        )
        return ids

    def expert_lora_ids(self, batch: Batch, expert_ids: Tensor, num_experts: int) -> Tensor:
        ids = self._allocate_ids(len(expert_ids))
        self._engine.expert_lora_ids(
            adapter_indices=batch.adapter_indices.data_ptr(),
            expert_ids=expert_ids.data_ptr(),
            num_rows=batch.num_tokens,
            top_k=len(expert_ids) // batch.num_tokens,
            num_experts=num_experts,
            ids=ids.data_ptr(),
        )
        return ids

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        widths = [part.shape[1] for part in parts]
        out = self._activations.allocate(len(parts[0]), sum(widths))
        for part, destination in zip(parts, out.split(widths, dim=1), strict=True):
            self._copy(part, destination)
        return out

    def select_experts(self, logits: Tensor, params: RoutingParams) -> tuple[Tensor, Tensor]:
        num_rows, num_experts = logits.shape
        topk_ids, topk_weights = self._activations.allocate(2, num_rows * params.top_k)
        self._engine.select_experts(
            logits=self._args.rows(logits),
            num_rows=num_rows,
            params=self._args.routing(params, num_experts),
            topk_ids=topk_ids.data_ptr(),
            topk_weights=topk_weights.data_ptr(),
        )
        return topk_ids.view(torch.int32), topk_weights

    def moe_combine(self, x: Tensor, topk_weights: Tensor, top_k: int) -> Tensor:
        num_rows = len(x) // top_k
        width = x.shape[1]
        out = self._activations.allocate(num_rows, width)
        self._engine.moe_combine(
            x=self._args.rows(x),
            topk_weights=topk_weights.data_ptr(),
            num_rows=num_rows,
            top_k=top_k,
            width=width,
            out=self._args.rows(out),
        )
        return out

    def add(self, x: Tensor, update: Tensor, update_scale: float = 1.0, sum_scale: float = 1.0) -> None:
        num_rows, width = x.shape
        self._engine.add(
            x=self._args.rows(x),
            update=self._args.rows(update),
            num_rows=num_rows,
            width=width,
            update_scale=update_scale,
            sum_scale=sum_scale,
        )

    def norm(self, residual: Tensor, update: Tensor | None, params: NormParams) -> Tensor:
        num_rows, width = residual.shape
        out = self._activations.allocate(num_rows, width)
        self._engine.norm(
            residual=self._args.rows(residual),
            update=self._args.rows(update),
            num_rows=num_rows,
            width=width,
            params=self._args.norm(params),
            out=self._args.rows(out),
        )
        return out

    def activate(self, x: Tensor, factor: Tensor | None, activation: Activation) -> Tensor:
        num_rows, width = x.shape
        out = self._activations.allocate(num_rows, width)
        self._engine.activate(
            x=self._args.rows(x),
            factor=self._args.rows(factor),
            num_rows=num_rows,
            width=width,
            activation=self._args.activations[activation],
            out=self._args.rows(out),
        )
        return out

    def rope_and_cache(self, batch: Batch, qkv: Tensor, params: RopeParams, cache: KVCache) -> None:
        assert isinstance(cache, CpuKVCache)
        self._engine.rope_and_cache(
            batch=self._args.batch(batch),
            qkv=self._args.rows(qkv),
            has_kv=qkv.shape[1] > cache.heads.q_size,
            rope=self._args.rope(params),
            cache=cache.args,
        )

    def paged_attention(self, batch: Batch, qkv: Tensor, cache: KVCache, params: AttentionParams) -> Tensor:
        assert isinstance(cache, CpuKVCache)
        out = self._activations.allocate(batch.num_tokens, cache.heads.q_size)
        self._engine.paged_attention(
            batch=self._args.batch(batch),
            qkv=self._args.rows(qkv),
            cache=cache.args,
            params=self._args.attention(params),
            out=self._args.rows(out),
        )
        return out

    def causal_conv1d(self, batch: Batch, x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
        out = self._activations.allocate(*x.shape)
        self._engine.causal_conv1d(
            batch=self._args.batch(batch),
            x=self._args.rows(x),
            params=self._args.conv1d(weight=weight, bias=bias, states=states),
            out=self._args.rows(out),
        )
        return out

    def gated_delta_rule(
        self, batch: Batch, qkv: Tensor, gates: Tensor, params: DeltaNetParams, states: Tensor
    ) -> Tensor:
        _, num_value_heads, _, value_dim = states.shape
        out = self._activations.allocate(batch.num_tokens, num_value_heads * value_dim)
        self._engine.gated_delta_rule(
            batch=self._args.batch(batch),
            qkv=self._args.rows(qkv),
            gates=self._args.rows(gates),
            params=self._args.delta_net(params, states),
            out=self._args.rows(out),
        )
        return out

    def selective_scan(self, batch: Batch, xbc: Tensor, dt: Tensor, params: ScanParams, states: Tensor) -> Tensor:
        _, num_heads, _, head_dim = states.shape
        out = self._activations.allocate(batch.num_tokens, num_heads * head_dim)
        self._engine.selective_scan(
            batch=self._args.batch(batch),
            xbc=self._args.rows(xbc),
            dt=self._args.rows(dt),
            params=self._args.scan(params, states),
            out=self._args.rows(out),
        )
        return out

    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, bitmasks: Tensor) -> None:
        bitmask = bitmasks.view(torch.int32)
        self._engine.apply_token_bitmask(
            logits=self._args.rows(logits),
            row_indices=rows.data_ptr(),
            num_rows=len(rows),
            vocab_size=logits.shape[1],
            bitmask=bitmask.data_ptr(),
            bitmask_stride=bitmask.stride()[0],
        )

    def sample(self, logits: Tensor, params: Tensor) -> Tensor:
        num_rows, vocab_size = logits.shape
        token_ids = torch.empty(num_rows, dtype=torch.int32)
        self._engine.sample(
            logits=self._args.rows(logits),
            num_rows=num_rows,
            vocab_size=vocab_size,
            params=params.data_ptr(),
            token_ids=token_ids.data_ptr(),
        )
        return token_ids

    def graph_sizes(self) -> list[int]:
        return [1]  # padding a batch costs arithmetic on a CPU, so every other size is captured on its first use

    def capture(self, forward: Forward) -> Forward:
        replay_kernels, output = self._capture(lambda: self._copy_to_graph_output(forward()))

        def replay() -> Tensor:
            replay_kernels()
            return output

        return replay

    def capture_sampling(self, compute_logits: Forward, params: Tensor) -> tuple[Callable[[], None], Tensor]:
        """A function that computes the logits and samples from them, and the tensor that it writes the token ids to."""
        return self._capture(lambda: self.sample(compute_logits(), params))

    def _capture(self, forward: Forward) -> tuple[Callable[[], None], Tensor]:
        graph = self._kernels.Graph()
        self._engine.begin_capture(graph)
        try:
            output = forward()
        finally:
            self._engine.end_capture()
        return partial(self._engine.replay, graph), output

    def count_tasks(self, work: Callable[[], object]) -> list[int]:
        """Calls `work`, and returns the number of tasks in each loop that the threads shared. A loop is a barrier."""
        task_counts: list[int] = self._engine.count_tasks(work)
        return task_counts

    def _allocate_ids(self, num_ids: int) -> Tensor:
        return self._activations.allocate(1, num_ids)[0].view(torch.int32)

    def _copy_to_graph_output(self, x: Tensor) -> Tensor:
        """Without this copy, each of hundreds of graphs would hold on to a buffer of the pool for its output."""
        output = self._activations.graph_output(*x.shape)
        self._copy(x, output)
        return output

    def _copy(self, x: Tensor, out: Tensor) -> None:
        num_rows, width = x.shape
        self._engine.activate(
            x=self._args.rows(x),
            factor=self._args.rows(None),
            num_rows=num_rows,
            width=width,
            activation=self._args.activations["identity"],
            out=self._args.rows(out),
        )
