"""GGUF's quantized types, against gguf's own dequantizer."""

import numpy as np
import pytest
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from tests.gguf_blocks import dequantize
from tokenbus_common.model.gguf.reader import QUANTIZED_TYPES
from tokenbus_worker.weights.gguf import blocks


def test_the_reader_admits_the_types_that_can_be_unpacked():
    assert set(blocks.UNPACKERS) == set(QUANTIZED_TYPES)


@pytest.mark.parametrize("type_name", QUANTIZED_TYPES)
def test_random_bytes_give_the_same_bits_as_in_gguf(type_name, monkeypatch):
    monkeypatch.setattr(blocks, "CHUNK_WEIGHTS", 100 * 256)
    _, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
    # No byte is 255, which as an e8m0 is NaN to torch and 2**128 to gguf.
    rows = np.random.default_rng(0).integers(255 if type_name == "MXFP4" else 256, size=(400, 3 * block_bytes))
    rows = rows.astype(np.uint8)
    expected = dequantize(type_name, rows)
    actual = blocks.unpack(type_name, torch.from_numpy(rows)).dequantize().numpy()
    is_number = ~np.isnan(expected)
    assert is_number.mean() > 0.9
    assert np.array_equal(actual.view(np.int32)[is_number], expected.view(np.int32)[is_number])
