"""What --quantize does to a matrix at load time. It needs no calibration data."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from tokenbus_worker.arithmetic import round_up
from tokenbus_worker.weights.quantization.importance import estimate_head_importance, estimate_importance
from tokenbus_worker.weights.quantization.rtn import quantize_rtn
from tokenbus_worker.weights.quantization.search import quantize_by_search
from tokenbus_worker.weights.quantization.weight import QuantizedWeight

QuantizeMode = Literal["int8", "int4"]

CPU_CHUNK_WEIGHTS = 1 << 18  # Small chunks keep the temporary tensors in the CPU's cache.
GPU_CHUNK_WEIGHTS = 1 << 23  # On a GPU, kernel launches cost more than cache misses.
CHUNK_ROW_MULTIPLE = 32  # The search vectorizes over rows.
MAX_THREADS = 8  # Every operation takes the GIL to start, which limits what more threads gain.


@dataclass(frozen=True)
class Quantizer:
    """Works on the device that a weight is on. The result is the same with any `num_threads`."""

    mode: QuantizeMode
    num_threads: int = 1

    def linear(self, weight: Tensor) -> QuantizedWeight:
        if self.mode == "int8":  # A search has no measurable gain at 8 bits.
            return self._in_chunks(weight, partial(quantize_rtn, quant_type="int8"))
        with _single_threaded_operations():
            importance = estimate_importance(weight)
        return self._in_chunks(weight, partial(quantize_by_search, quant_type="int4", importance=importance))

    def embedding(self, weight: Tensor) -> QuantizedWeight:
        """With 4 bits, an LM head would cost about as much quality as all the other layers together."""
        if self.mode == "int8":
            return self.linear(weight)
        with _single_threaded_operations():
            importance = estimate_head_importance(weight)
        return self._in_chunks(weight, partial(quantize_by_search, quant_type="int6", importance=importance))

    def _in_chunks(self, weight: Tensor, quantize: Callable[[Tensor], QuantizedWeight]) -> QuantizedWeight:
        out_features, in_features = weight.shape
        chunk_weights = CPU_CHUNK_WEIGHTS if weight.is_cpu else GPU_CHUNK_WEIGHTS
        chunk_rows = round_up(max(1, chunk_weights // in_features), CHUNK_ROW_MULTIPLE)
        first_row = quantize(weight[:1])  # This shows the types and the widths of the result's tensors.
        tensors = {name: row.new_empty(out_features, row.shape[1]) for name, row in first_row.row_tensors().items()}

        def quantize_chunk(start: int) -> None:
            rows = slice(start, start + chunk_rows)
            for name, values in quantize(weight[rows]).row_tensors().items():
                tensors[name][rows] = values

        starts = range(0, out_features, chunk_rows)
        if weight.is_cpu:
            with _single_threaded_operations(), ThreadPoolExecutor(min(self.num_threads, MAX_THREADS)) as pool:
                list(pool.map(torch.inference_mode()(quantize_chunk), starts))
        else:  # Another thread would not be on this thread's CUDA stream.
            for start in starts:
                quantize_chunk(start)
        return first_row.with_tensors(tensors)


@contextmanager
def _single_threaded_operations() -> Iterator[None]:
    """How torch splits an operation among its threads can change the last bits of the result."""
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(num_threads)
