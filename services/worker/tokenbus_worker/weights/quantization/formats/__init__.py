"""The published forms of quantized checkpoints, by the quant_method in config.json."""

from typing import Any

from pydantic import ValidationError

from tokenbus_common.errors import FatalError
from tokenbus_worker.weights.quantization.formats.awq import Awq
from tokenbus_worker.weights.quantization.formats.compressed_tensors import CompressedTensors
from tokenbus_worker.weights.quantization.formats.fp8 import FbgemmFp8, Fp8
from tokenbus_worker.weights.quantization.formats.gptq import Gptq
from tokenbus_worker.weights.quantization.formats.interface import QuantFormat

FORMATS: dict[str, type[QuantFormat]] = {
    "awq": Awq,
    "gptq": Gptq,
    "fp8": Fp8,
    "fbgemm_fp8": FbgemmFp8,
    "compressed-tensors": CompressedTensors,
}


def choose_format(config: dict[str, Any]) -> QuantFormat:
    method = str(config.get("quant_method")).lower()
    if method not in FORMATS:
        raise FatalError(f"quantization_config.quant_method is {method!r}; {', '.join(FORMATS)} can be served")
    try:
        return FORMATS[method].model_validate(config)
    except ValidationError as error:
        problem = error.errors()[0]
        setting = ".".join(map(str, ("quantization_config", *problem["loc"])))
        found = "" if isinstance(problem["input"], dict) else f" = {problem['input']!r}"
        reason = problem["msg"].removeprefix("Value error, ")
        raise FatalError(f"{setting}{found} cannot be served ({method}): {reason}") from None
