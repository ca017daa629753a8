"""Memory-mapping the tensors of a safetensors file."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.models import loader_for
from tests.worker.weights.helpers import save_checkpoint, seeded_randn
from tokenbus_common.errors import FatalError
from tokenbus_worker.weights.checkpoint import SafetensorsCheckpoint

MEMORY_MAPS = Path("/proc/self/maps")


@pytest.mark.skipif(not MEMORY_MAPS.exists(), reason="needs Linux's list of mappings")
def test_a_file_is_mapped_for_as_long_as_its_tensor_lives(tmp_path):
    checkpoint = save_checkpoint(tmp_path, {"a.weight": seeded_randn(64, 64)})
    tensor = checkpoint.tensor("a.weight", (64, 64))
    assert str(tmp_path) in MEMORY_MAPS.read_text()
    del tensor
    assert str(tmp_path) not in MEMORY_MAPS.read_text()


def test_reading_a_tensor_does_not_parse_the_header_again(tmp_path):
    weight = seeded_randn(3, 5).half()
    checkpoint = save_checkpoint(tmp_path, {"a.weight": seeded_randn(8, 8), "b.weight": weight})
    (path,) = tmp_path.iterdir()
    with path.open("r+b") as file:
        file.write(bytes(64))  # This overwrites the beginning of the header.
    assert torch.equal(checkpoint.tensor("b.weight", (3, 5)), weight)


def test_an_unaligned_tensor_is_read(tmp_path):
    weight = seeded_randn(2, 3)
    entry = {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, weight.nbytes]}
    header = json.dumps({"a.weight": entry}).encode().ljust(101)  # The odd length misaligns the data.
    path = tmp_path / "unaligned.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + weight.numpy().tobytes())
    assert torch.equal(SafetensorsCheckpoint([path], None).tensor("a.weight", (2, 3)), weight)


def test_a_truncated_file_is_refused_by_name(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(FatalError, match=r"cannot read .*model\.safetensors"):
        loader_for(folder, backend=None)
