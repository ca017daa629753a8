"""The formats of quantized checkpoints, by the `quant_method` in config.json."""

from typing import Any

from pydantic import ValidationError

from tokenbus_common.errors import FatalError
from tokenbus_worker.weights.quantization.formats.awq import AwqFormat
from tokenbus_worker.weights.quantization.formats.compressed_tensors import CompressedTensorsFormat
from tokenbus_worker.weights.quantization.formats.fp4 import Mxfp4Format
from tokenbus_worker.weights.quantization.formats.fp8 import FbgemmFp8Format, Fp8Format
from tokenbus_worker.weights.quantization.formats.gptq import GptqFormat
from tokenbus_worker.weights.quantization.formats.interface import QuantFormat
from tokenbus_worker.weights.quantization.formats.modelopt import ModelOptFormat

FORMATS: dict[str, type[QuantFormat]] = {
    "awq": AwqFormat,
    "gptq": GptqFormat,
    "fp8": Fp8Format,
    "fbgemm_fp8": FbgemmFp8Format,
    "compressed-tensors": CompressedTensorsFormat,
    "modelopt": ModelOptFormat,
    "mxfp4": Mxfp4Format,
}


def choose_format(quantization_config: dict[str, Any]) -> QuantFormat:
    """Raises a FatalError that names the first setting which cannot be served."""
    quant_method = str(quantization_config.get("quant_method")).lower()
    if quant_method not in FORMATS:
        raise FatalError(f"quantization_config.quant_method is {quant_method!r}; {', '.join(FORMATS)} can be served")
    try:
        return FORMATS[quant_method].model_validate(quantization_config)
    except ValidationError as error:
        problem = error.errors()[0]
        setting = ".".join(map(str, ("quantization_config", *problem["loc"])))
        if not isinstance(problem["input"], dict):
            setting += f" = {problem['input']!r}"
        reason = problem["msg"].removeprefix("Value error, ")
        raise FatalError(f"{setting} cannot be served ({quant_method}): {reason}") from None
