"""The check at start-up that a backend agrees with `reference`, on a small model with the real one's heads."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_common.settings import RankSettings, SharedSettings
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.distributed import ParallelGroup
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.interface import ModelConfig
from tokenbus_worker.runner.model_runner import ModelRunner
from tokenbus_worker.startup.warmup import dummy_steps
from tokenbus_worker.weights.checkpoint import RandomCheckpoint
from tokenbus_worker.weights.quantization.grouping import regroup
from tokenbus_worker.weights.quantization.weight import GROUP_SIZES, Weight

LENGTHS = [2, 17, 70]  # within a block, across its edge, and over several
VOCABULARY, BLOCKS = 304, 8
DRAWS = [[0, 0, 1, 0, 0], [0.7, 5, 1, 0, 0.6], [1.2, 0, 0.2, 0.05, 0.3]]
TOLERANCE = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}  # of the relative error of the logits
KV_TOLERANCE = {"auto": 0, "int8": 1e-2, "fp8": 5e-2}  # more, since a value may round to the neighbouring code


class _RandomFp8(RandomCheckpoint):
    """--quantize has no FP8 to stand in for a published checkpoint's."""

    def linear(self, name: str, outputs: int, inputs: int) -> Weight:
        weight = self.tensor(f"{name}.weight", (outputs, inputs))
        if outputs == VOCABULARY:  # publishers leave the embedding and the output head alone
            return weight
        owners = torch.arange(inputs) // max(GROUP_SIZES)
        peaks = torch.stack([group.abs().amax(1) for group in weight.float().split(max(GROUP_SIZES), 1)], 1)
        scales = peaks / torch.finfo(torch.float8_e4m3fn).max
        codes = (weight / scales[:, owners]).to(torch.float8_e4m3fn).view(torch.uint8)
        return regroup("fp8", codes, scales, None, owners)


def check_kernels(family: ModelConfig, real: WeightLoader) -> float:
    """Returns the relative error of the logits, unless that is too large."""
    device, small, published = real.device, family.tiny_config(VOCABULARY), real.checkpoint.quant_type
    ours = WeightLoader(
        (_RandomFp8 if published == "fp8" else RandomCheckpoint)(real.checkpoint.dtype, torch.device("cpu")),
        real.backend,
        ParallelGroup(RankSettings(), device.collectives),
        device,
        max(LENGTHS),
        real.quantize if published in (None, "fp8") else published,
        real.kv_cache_dtype,
    )
    oracle = replace(ours, backend=ReferenceBackend(device, torch.float32))
    got, expected = (_logits(small, loader) for loader in (ours, oracle))
    error = float((got - expected).norm() / expected.norm())
    advice = "--disable-custom-kernels serves without them"
    if not error < TOLERANCE[real.backend.dtype] + KV_TOLERANCE[real.kv_cache_dtype]:
        raise FatalError(f"the {real.backend.name} kernels differ from `reference` by {error:.2%}; {advice}")
    draws = device.upload(np.array(DRAWS, np.float32))
    if not torch.equal(real.backend.sample(expected, draws), oracle.backend.sample(expected, draws)):
        raise FatalError(f"the {real.backend.name} kernels sample other tokens than `reference`; {advice}")
    return error


def _logits(family: ModelConfig, loader: WeightLoader) -> Tensor:
    runner = ModelRunner(loader, family.build(loader), len(LENGTHS), SharedSettings())
    runner.allocate(BLOCKS, BLOCKS)
    *_, logits = (runner.compute(step)[-1] for step in dummy_steps(LENGTHS, VOCABULARY, BLOCKS))
    assert logits is not None
    return logits
