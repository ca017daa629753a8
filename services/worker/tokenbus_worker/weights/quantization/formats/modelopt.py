"""The formats of NVIDIA's Model Optimizer: FP8 and NVFP4. Its scales for activations and the KV cache are not read."""

from typing import Literal

from tokenbus_worker.weights.quantization.formats.fp4 import NVFP4_GROUP_SIZE, read_nvfp4
from tokenbus_worker.weights.quantization.formats.fp8 import read_fp8
from tokenbus_worker.weights.quantization.formats.interface import LayerShape, QuantFormat, ScaleBlock, StoredLayer
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, QuantType


class ModelOptFormat(QuantFormat):
    quant_algo: Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4"]

    @property
    def quant_type(self) -> QuantType:
        return "fp4" if self.quant_algo == "NVFP4" else "fp8"

    @property
    def qweight_suffix(self) -> str:
        return "weight"

    def scale_block(self, layer: LayerShape) -> ScaleBlock:
        if self.quant_algo == "NVFP4":
            return ScaleBlock.per_group(layer, NVFP4_GROUP_SIZE)
        return ScaleBlock.per_tensor(layer) if self.quant_algo == "FP8" else ScaleBlock.per_channel(layer)

    def read(self, layer: StoredLayer) -> QuantizedWeight:
        if self.quant_algo == "NVFP4":
            return read_nvfp4(layer, "weight", global_scale=layer.read("weight_scale_2", (), (1,)))
        return read_fp8(layer, "weight_scale", self.scale_block(layer))
