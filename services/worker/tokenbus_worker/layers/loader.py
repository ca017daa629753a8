"""Loading this rank's shards of a checkpoint, quantizing them if requested, and packing them for the backend."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_worker.backends.interface import Backend, KVCacheDtype, Matrix
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.distributed import ParallelGroup
from tokenbus_worker.layers.linear import Linear, StackedLora
from tokenbus_worker.layers.lora_slots import LoraSlots
from tokenbus_worker.layers.rope import RopeConfig
from tokenbus_worker.layers.weight_cache import WeightCache
from tokenbus_worker.weights.checkpoint import Checkpoint
from tokenbus_worker.weights.expert_lora import ExpertStack
from tokenbus_worker.weights.lora import LoraAdapters, LoraLayer
from tokenbus_worker.weights.quantization.quantizer import QuantizeMode, Quantizer
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, Weight
from tokenbus_worker.weights.sharding import Shard, WeightSlice, fuse_rows, layout_of, select_columns, select_rows


@dataclass(frozen=True)
class WeightLoader:
    """What a family builds its layers from. It applies tensor parallelism, quantization and LoRA for every family."""

    checkpoint: Checkpoint
    backend: Backend
    parallel_group: ParallelGroup
    device: Device
    max_seq_len: int
    quantize: QuantizeMode | None = None
    kv_cache_dtype: KVCacheDtype = "auto"
    adapters: LoraAdapters = field(default_factory=lambda: LoraAdapters({}))
    lora_slots: LoraSlots | None = None  # With slots, `adapters` is empty.
    weight_cache: WeightCache | None = None  # of this checkpoint
    has_lm_head: bool = True  # An embedding model is a decoder without one.
    transposed: bool = False  # Whether linear layers are stored as [in_features, out_features], as in GPT-2.
    _cos_sin_caches: dict[tuple[RopeConfig, int], Tensor] = field(default_factory=dict)

    def shard(self, size: int) -> Shard:
        """This rank's shard of a dimension that can be split anywhere."""
        return Shard(size, self.parallel_group.shard_range(size))

    def shard_heads(self, num_heads: int, num_kv_heads: int) -> tuple[Shard, Shard]:
        """This rank's query heads, and the KV heads that they read."""
        local_heads, local_kv_heads = self.parallel_group.shard_heads(num_heads, num_kv_heads)
        return Shard(num_heads, local_heads), Shard(num_kv_heads, local_kv_heads)

    def parameter(self, name: str, *shape: int, rows: list[range] | None = None) -> Tensor:
        """A small tensor, such as a bias or a norm's weight, in fp32 on the device. `rows` selects a shard."""
        tensor = self.checkpoint.tensor(name, shape)
        if rows is not None:
            tensor = torch.cat([tensor[span.start : span.stop : span.step] for span in rows])
        return tensor.to(self.device.place, torch.float32, copy=True)

    def cos_sin_cache(self, rope: RopeConfig, head_dim: int) -> Tensor:
        """The rope's table on the device. Layers with the same rope share one table."""
        key = (rope, head_dim)
        if key not in self._cos_sin_caches:
            self._cos_sin_caches[key] = rope.cos_sin_cache(head_dim, self.max_seq_len).to(self.device.place)
        return self._cos_sin_caches[key]

    def embedding(self, weight_slice: WeightSlice, hidden_size: int) -> Matrix:
        """A token embedding or an LM head."""

        def pack() -> list[Matrix]:
            weight = self.checkpoint.linear(weight_slice.name, weight_slice.out_features, hidden_size)
            weight = select_rows(weight, weight_slice.rows)
            return [self.backend.pack_matrix(self.quantized(weight, is_embedding=True), None)]

        return self.cached(("embedding", weight_slice, hidden_size), pack)[0]

    def replicated(self, name: str, out_features: int, in_features: int, bias: bool = False) -> Matrix:
        """A small matrix, such as an MoE router, that every rank holds in full and that `quantize` leaves alone."""
        weight = self.checkpoint.linear(name, out_features, in_features)
        return self.backend.pack_matrix(weight, self.parameter(f"{name}.bias", out_features) if bias else None)

    def dense_shard(self, weight_slice: WeightSlice, in_shard: Shard) -> Tensor:
        """A matrix that a layer rearranges before packing it, and that therefore cannot stay quantized."""
        weight = self._load_shard(weight_slice, in_shard)
        if isinstance(weight, Tensor):
            return weight
        return weight.dequantize().to(self.checkpoint.dtype if self.backend.rounds_products else self.backend.dtype)

    def fused_bias(self, slices: list[WeightSlice]) -> Tensor:
        biases = []
        for weight_slice in slices:
            bias = self.parameter(f"{weight_slice.name}.bias", weight_slice.out_features, rows=weight_slice.rows)
            biases.append(bias)
        return torch.cat(biases)

    def column_parallel(self, slices: list[WeightSlice], in_features: int, bias: bool = False) -> Linear:
        """Fuse layers that share an input into one layer. Every rank computes a shard of the output features."""
        return self._load_linear(slices, Shard.whole(in_features), bias=bias, reduce_group=None)

    def row_parallel(self, name: str, out_features: int, in_shard: Shard, bias: bool = False) -> Linear:
        """A layer of which every rank holds a shard of the input features. The ranks' outputs are summed."""
        slices = [WeightSlice.whole(name, out_features)]
        adds_bias = bias and self.parallel_group.rank == 0  # The sum must contain the bias only once.
        return self._load_linear(slices, in_shard, bias=adds_bias, reduce_group=self.parallel_group)

    def experts(self, slices_by_expert: list[list[WeightSlice]], in_shard: Shard) -> list[Matrix]:
        """The parts of a fused layer, each as a stack with one matrix for every expert."""
        return self.cached(
            ("experts", slices_by_expert, in_shard), lambda: self._pack_experts(slices_by_expert, in_shard)
        )

    def lora(self, slices: list[WeightSlice], in_shard: Shard) -> StackedLora | None:
        """The adapters' weights for a fused layer."""
        return self.stacked_lora(LoraLayer(lambda adapter: [adapter.fused_weights(slices, in_shard)], len(slices)))

    def expert_lora(self, stack: ExpertStack, slices_by_expert: list[list[WeightSlice]]) -> StackedLora | None:
        """The same for a layer of the experts, in the order of `Backend.expert_lora_ids`."""
        num_fused = len(slices_by_expert[0])
        layer = LoraLayer(lambda adapter: adapter.expert_weights(stack, slices_by_expert), num_fused, is_expert=True)
        return self.stacked_lora(layer)

    def stacked_lora(self, layer: LoraLayer) -> StackedLora | None:
        """The layer's slots or, without slots, the adapters' weights. None if no adapter can target it."""
        if self.lora_slots:
            return self.lora_slots.allocate(layer)
        matrices = self.adapters.weights_for(layer)
        return StackedLora.pack(matrices, self.backend) if matrices else None

    def refuse_lora(self, stacks: StackedLora, cause: str) -> None:
        """Refuse the adapters that target a layer which cannot apply them: at once, or with slots as they come."""
        if self.lora_slots is None:
            raise FatalError(cause)
        self.lora_slots.refuse(stacks, cause)

    def quantized(self, weight: Weight, is_embedding: bool = False) -> Weight:
        """The weight as `quantize` asks for it."""
        if self.quantize is None or isinstance(weight, QuantizedWeight):
            return weight
        quantizer = Quantizer(self.quantize, self.device.threads)
        weight = weight.to(self.device.place)
        return quantizer.embedding(weight) if is_embedding else quantizer.linear(weight)

    def cached(self, layer_key: object, pack: Callable[[], list[Matrix]]) -> list[Matrix]:
        """What `pack` gives, through the weight cache if there is one. `layer_key` holds all that `pack` depends on."""
        return self.weight_cache.load(layer_key, pack) if self.weight_cache else pack()

    def _pack_experts(self, slices_by_expert: list[list[WeightSlice]], in_shard: Shard) -> list[Matrix]:
        parts_by_expert = [self._load_fused_parts(slices, in_shard) for slices in slices_by_expert]
        layouts = {tuple((part.shape, layout_of(part)) for part in parts) for parts in parts_by_expert}
        if len(layouts) > 1:
            raise FatalError(
                f"{slices_by_expert[0][0].name} and the other experts are quantized in unlike groups; "
                "with desc_act, experts cannot be split by --tensor-parallel"
            )
        return [self.backend.pack_stack(weights) for weights in zip(*parts_by_expert, strict=True)]

    def _load_linear(
        self, slices: list[WeightSlice], in_shard: Shard, bias: bool, reduce_group: ParallelGroup | None
    ) -> Linear:
        parts = self.cached(("linear", slices, in_shard, bias), lambda: self._pack_linear(slices, in_shard, bias))
        return Linear(self.backend, parts, self.lora(slices, in_shard), reduce_group)

    def _pack_linear(self, slices: list[WeightSlice], in_shard: Shard, bias: bool) -> list[Matrix]:
        weights = self._load_fused_parts(slices, in_shard)
        sizes = [weight.shape[0] for weight in weights]
        biases = self.fused_bias(slices).split(sizes) if bias else [None] * len(weights)
        return [self.backend.pack_matrix(weight, part_bias) for weight, part_bias in zip(weights, biases, strict=True)]

    def _load_fused_parts(self, slices: list[WeightSlice], in_shard: Shard) -> list[Weight]:
        """One weight, unless the slices are stored in unlike types."""
        parts = fuse_rows([self._load_shard(weight_slice, in_shard) for weight_slice in slices])
        return [self.quantized(part) for part in parts]

    def _load_shard(self, weight_slice: WeightSlice, in_shard: Shard) -> Weight:
        weight: Weight
        if self.transposed:
            stored = self.checkpoint.tensor(f"{weight_slice.name}.weight", (in_shard.size, weight_slice.out_features))
            weight = stored.T.to(self.checkpoint.dtype)
        else:
            weight = self.checkpoint.linear(weight_slice.name, weight_slice.out_features, in_shard.size)
        weight = select_rows(weight, weight_slice.rows)
        return select_columns(weight, in_shard.local)
