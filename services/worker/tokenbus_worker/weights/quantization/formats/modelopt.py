"""The formats of NVIDIA's Model Optimizer: FP8 and NVFP4. Its scales for activations and the KV cache are not read."""

from typing import Literal

from tokenbus_worker.weights.quantization.formats.fp4 import read_nvfp4
from tokenbus_worker.weights.quantization.formats.fp8 import read_fp8
from tokenbus_worker.weights.quantization.formats.interface import QuantFormat, StoredLayer
from tokenbus_worker.weights.quantization.formats.scales import ScaleBlock
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, QuantType


class ModelOptFormat(QuantFormat):
    quant_algo: Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4"]

    @property
    def quant_type(self) -> QuantType:
        return "fp4" if self.quant_algo == "NVFP4" else "fp8"

    @property
    def qweight_suffix(self) -> str:
        return "weight"

    def read(self, layer: StoredLayer) -> QuantizedWeight:
        if self.quant_algo == "NVFP4":
            return read_nvfp4(layer, "weight", global_scale=layer.read("weight_scale_2", (), (1,)))
        block = ScaleBlock.per_tensor(layer) if self.quant_algo == "FP8" else ScaleBlock.per_channel(layer)
        return read_fp8(layer, "weight_scale", block)
