"""The check at start-up that a backend agrees with `reference`, on a tiny model with the real model's heads."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_common.settings import RankSettings, SharedSettings
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.distributed import ParallelGroup
from tokenbus_worker.layers.interface import CacheSizes
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.bert import Bert, BertConfig
from tokenbus_worker.models.interface import ModelConfig
from tokenbus_worker.runner.embedding.native_encoder import NativeEncoder
from tokenbus_worker.runner.model_runner import ModelRunner
from tokenbus_worker.startup.dummy_steps import dummy_steps
from tokenbus_worker.weights.checkpoint import RandomCheckpoint
from tokenbus_worker.weights.quantization.grouping import regroup
from tokenbus_worker.weights.quantization.random_weights import SAMPLE_SHAPE
from tokenbus_worker.weights.quantization.rtn import quantize_rtn
from tokenbus_worker.weights.quantization.weight import GROUP_SIZES, QuantizedWeight, QuantType, Weight

PROMPT_LENS = [2, 17, 70]  # within a block, across a block's edge, and over several blocks
VOCAB_SIZE = 304
NUM_BLOCKS = 8
SAMPLING_PARAMS = [  # for every prompt: temperature, top_k, top_p, min_p, uniform
    [0, 0, 1, 0, 0],
    [0.7, 5, 1, 0, 0.6],
    [1.2, 0, 0.2, 0.05, 0.3],
]
# The relative error that the logits may have. An 8-bit KV cache adds to it, as a value may round to the next code.
TOLERANCE = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
KV_CACHE_TOLERANCE = {"auto": 0, "int8": 1e-2, "fp8": 5e-2}
ROUNDED_PRODUCT_TOLERANCE = 4e-2  # what inputs of 8 bits add to one product
SAMPLE_NUM_ROWS = (3, 260)  # A backend may multiply few rows and many rows in different ways.
SAMPLE_EMBEDDING_STEP = 7
CPU = torch.device("cpu")
ADVICE = "--disable-custom-kernels serves without them"


class _RandomQuantizedCheckpoint(RandomCheckpoint):
    """Stands in for a quantized checkpoint, whose FP8 codes or zero points --quantize does not make."""

    def __init__(self, dtype: torch.dtype, quant_type: QuantType) -> None:
        super().__init__(dtype, CPU)
        self.quant_type: QuantType = quant_type

    def linear(self, name: str, out_features: int, in_features: int) -> Weight:
        weight = self.tensor(f"{name}.weight", (out_features, in_features))
        if out_features == VOCAB_SIZE:  # published checkpoints leave the embedding and the LM head unquantized
            return weight
        if self.quant_type == "fp4":  # The codes of int4 will do as random indices, and its scales fit them.
            integers = quantize_rtn(weight, "int4")
            return replace(integers, quant_type="fp4", scales=integers.scales.float(), zeros=None)
        if self.quant_type != "fp8":
            return quantize_rtn(weight, self.quant_type)
        group_size = max(GROUP_SIZES)
        group_of_column = torch.arange(in_features) // group_size
        groups = weight.float().split(group_size, dim=1)
        absmax = torch.stack([group.abs().amax(dim=1) for group in groups], dim=1)
        scales = absmax / torch.finfo(torch.float8_e4m3fn).max
        codes = (weight / scales[:, group_of_column]).to(torch.float8_e4m3fn).view(torch.uint8)
        return regroup("fp8", codes, scales, None, group_of_column)


def check_kernels(config: ModelConfig, loader: WeightLoader) -> float:
    """Refuse the loader's backend if its logits or samples are wrong. Returns the relative error of the logits."""
    backend = loader.backend
    reference = ReferenceBackend(loader.device, torch.float32)
    error, expected_logits = _compare_with_reference(partial(_decode_logits, config.tiny_config(VOCAB_SIZE)), loader)
    params = loader.device.upload(np.array(SAMPLING_PARAMS, np.float32))
    if not torch.equal(backend.sample(expected_logits, params), reference.sample(expected_logits, params)):
        raise FatalError(f"the {backend.name} kernels sample other tokens than `reference`; {ADVICE}")
    return error


def check_encoder_kernels(config: BertConfig, loader: WeightLoader) -> None:
    """Refuse the loader's backend if its hidden states are wrong."""
    tiny_config = config.tiny_config(VOCAB_SIZE)
    prompt_lens = [min(prompt_len, loader.max_seq_len - 1) for prompt_len in PROMPT_LENS]
    prefill, _ = dummy_steps(prompt_lens, vocab_size=VOCAB_SIZE, num_blocks=NUM_BLOCKS)

    def encode(tiny_loader: WeightLoader) -> Tensor:
        encoder = NativeEncoder(Bert(tiny_config, tiny_loader), tiny_config.hidden_size, loader.device)
        return torch.cat(encoder(prefill.new_sequences))

    _compare_with_reference(encode, loader)


def _compare_with_reference(
    run_tiny_model: Callable[[WeightLoader], Tensor], loader: WeightLoader
) -> tuple[float, Tensor]:
    """Returns the relative error of the tiny model's output, and its output on `reference`."""
    backend = loader.backend
    tiny_loader = _random_weight_loader(loader)
    samples: list[Weight] = [*loader.checkpoint.quantized_samples()]  # Nothing here can round to their types.
    weight = tiny_loader.checkpoint.linear("sample", *SAMPLE_SHAPE)
    samples.append(weight)
    if loader.quantize:
        samples += [tiny_loader.quantized(weight), tiny_loader.quantized(weight, is_embedding=True)]
    if backend.rounds_products:
        # A random router or recurrent layer can amplify rounding many times, so only the samples check such products.
        tiny_loader = replace(tiny_loader, checkpoint=RandomCheckpoint(backend.dtype, CPU), quantize=None)
    output = run_tiny_model(tiny_loader)
    expected = run_tiny_model(replace(tiny_loader, backend=ReferenceBackend(loader.device, torch.float32)))

    error = float((output - expected).norm() / expected.norm())
    tolerance = TOLERANCE[backend.dtype] + KV_CACHE_TOLERANCE[loader.kv_cache_dtype]
    if not error < tolerance:  # written so that NaN fails too
        raise FatalError(f"the {backend.name} kernels differ from `reference` by {error:.2%}; {ADVICE}")
    for sample in samples:
        _check_weight(sample, loader)
    return error, expected


def _check_weight(weight: Weight, loader: WeightLoader) -> None:
    """Multiplies one matrix, by itself and in a stack, and reads some of its rows back."""
    backend = loader.backend
    place = loader.device.place
    matrix = backend.pack_matrix(weight, None)
    stack = backend.pack_stack([weight])
    values = (weight.dequantize() if isinstance(weight, QuantizedWeight) else weight.float()).cpu()
    indices = torch.arange(0, matrix.out_features, SAMPLE_EMBEDDING_STEP, dtype=torch.int32)
    comparisons = [(backend.embed(indices.to(place), matrix), values[indices])]
    for num_rows in SAMPLE_NUM_ROWS:
        x = torch.randn(num_rows, matrix.in_features, generator=torch.Generator().manual_seed(0)).to(backend.dtype)
        products = x.float() @ values.T
        matrix_ids = torch.zeros(num_rows, dtype=torch.int32, device=place)
        comparisons.append((backend.linear(x.to(place), matrix), products))
        comparisons.append((backend.grouped_linear(x.to(place), stack, matrix_ids), products))

    tolerance = TOLERANCE[backend.dtype] + (ROUNDED_PRODUCT_TOLERANCE if backend.rounds_products else 0)
    for actual, expected in comparisons:
        if not (actual.float().cpu() - expected).norm() <= tolerance * expected.norm():
            weight_type = weight.quant_type if isinstance(weight, QuantizedWeight) else weight.dtype
            raise FatalError(f"the {backend.name} kernels misread {weight_type} weights; {ADVICE}")


def _random_weight_loader(loader: WeightLoader) -> WeightLoader:
    """A loader of random weights on a single rank, with the same backend and types as `loader`."""
    quant_type = loader.checkpoint.quant_type
    dtype = loader.checkpoint.dtype
    checkpoint = _RandomQuantizedCheckpoint(dtype, quant_type) if quant_type else RandomCheckpoint(dtype, CPU)
    return WeightLoader(
        checkpoint=checkpoint,
        backend=loader.backend,
        parallel_group=ParallelGroup(RankSettings(), loader.device.collectives),
        device=loader.device,
        max_seq_len=max(PROMPT_LENS),
        quantize=loader.quantize,
        kv_cache_dtype=loader.kv_cache_dtype,
    )


def _decode_logits(config: ModelConfig, loader: WeightLoader) -> Tensor:
    """The logits of a decode step after a prefill, with a row for every prompt."""
    runner = ModelRunner(loader, config.build(loader), max_batch_size=len(PROMPT_LENS), settings=SharedSettings())
    runner.allocate_cache(CacheSizes(num_blocks=NUM_BLOCKS, num_window_blocks=NUM_BLOCKS, num_state_slots=NUM_BLOCKS))
    prefill, decode = dummy_steps(PROMPT_LENS, vocab_size=VOCAB_SIZE, num_blocks=NUM_BLOCKS)
    runner.compute(prefill)
    logits = runner.compute(decode)
    assert logits is not None
    return logits
