"""A GGUF file in the place of a model's folder: what is read from it, and which files are refused."""

import shutil
import struct
from dataclasses import replace

import gguf
import numpy as np
import pytest

from tests.gguf_files import convert
from tokenbus_common.errors import FatalError
from tokenbus_common.model.gguf.reader import GgufFile
from tokenbus_common.model.info import read_model_info
from tokenbus_common.model.opening import open_model_files, open_served_files
from tokenbus_common.settings import ModelCopy, ModelSettings


@pytest.fixture(scope="module")
def contents(tiny_model):
    return convert(tiny_model)


def with_metadata(contents, changes):
    return replace(contents, metadata=contents.metadata | changes)


def info_of(path, **settings):
    return read_model_info(open_model_files(str(path), None), "model", ModelSettings(**settings))


def test_values_and_tensors_are_those_that_the_plain_reader_finds(contents, tmp_path):
    lists = {"strings": ["", "é", "a b"], "numbers": [1, -2], "floats": [0.5], "flags": [True, False]}
    path = with_metadata(contents, lists).write(tmp_path / "model.gguf")
    file = GgufFile(path)
    plain = gguf.GGUFReader(path)
    assert all(file.value(key) == pytest.approx(field.contents()) for key, field in plain.fields.items())
    assert [(each.name, each.start, each.num_bytes, each.shape) for each in file.tensors.values()] == [
        (each.name, each.data_offset, each.n_bytes, each.data.shape) for each in plain.tensors
    ]


def test_the_model_info_comes_from_the_file_alone(contents, tmp_path):
    sampling = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.penalty_repeat": 1.05}
    path = with_metadata(contents, sampling).write(tmp_path / "model.gguf")
    info = info_of(path)
    assert (info.vocab_size, info.eos_token_ids, info.max_total_tokens) == (333, [332], 4096)
    assert info.sampling_defaults == {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}
    assert info_of(path, generation_config="none").sampling_defaults == {}

    for name in ("config.json", "generation_config.json", "tokenizer.json", "modules.json"):
        (tmp_path / name).write_text('{"eos_token_id": 1}')
    assert info_of(path) == info


def test_a_copy_is_the_same_model_under_any_name_and_a_changed_file_is_not(contents, tmp_path):
    served = info_of(contents.write(tmp_path / "model.gguf"))
    copy = shutil.copy(tmp_path / "model.gguf", tmp_path / "blob")
    assert info_of(copy).digest == served.digest
    assert open_served_files(served, ModelCopy(model=str(copy))).weight_files() == [copy]

    tuned = replace(contents, tensors={name: values * 2 for name, values in contents.tensors.items()})
    assert info_of(tuned.write(tmp_path / "tuned.gguf")).digest != served.digest
    other = with_metadata(contents, {"tokenizer.chat_template": "other"}).write(tmp_path / "other.gguf")
    with pytest.raises(FatalError, match="differs"):
        open_served_files(served, ModelCopy(model=str(other)))


def test_a_file_is_refused_by_name_wherever_it_is_cut(contents, tmp_path):
    path = contents.write(tmp_path / "model.gguf")
    whole = path.read_bytes()
    header_bytes = min(tensor.start for tensor in GgufFile(path).tensors.values())
    for size in [*range(4, header_bytes, 53), len(whole) // 2, len(whole) - 32]:
        path.write_bytes(whole[:size])
        with pytest.raises(FatalError, match=r"model\.gguf is cut short"):
            info_of(path)


def test_a_damaged_header_raises_nothing_but_a_fatal_error(contents, tmp_path):
    path = contents.write(tmp_path / "model.gguf")
    whole = path.read_bytes()
    header_bytes = min(tensor.start for tensor in GgufFile(path).tensors.values())
    random = np.random.default_rng(0)
    num_refused = 0
    for offset in random.integers(header_bytes, size=200):
        path.write_bytes(whole[:offset] + random.bytes(1) + whole[offset + 1 :])
        try:
            info_of(path)
        except FatalError:
            num_refused += 1
    assert num_refused > 100


@pytest.mark.parametrize(
    ("field_offset", "message"),
    [(20, "begins at byte"), (24, r"blk\.0\.ffn_up\.weight begins at byte")],
    ids=["F16 for F32", "offset"],
)
def test_one_wrong_bit_in_the_list_of_tensors_is_refused(contents, tmp_path, field_offset, message):
    """After a matrix's name come 20 bytes of dimensions, 4 of its type and 8 of its offset."""
    path = contents.write(tmp_path / "model.gguf")
    data = bytearray(path.read_bytes())
    name = b"blk.0.ffn_up.weight"
    data[data.index(name) + len(name) + field_offset] ^= 1
    path.write_bytes(data)
    with pytest.raises(FatalError, match=f"is broken: .*{message}"):
        info_of(path)


def test_a_tensor_has_four_dimensions_at_most(contents, tmp_path):
    tensors = contents.tensors | {"other": np.zeros([1] * 5, np.float32)}
    with pytest.raises(FatalError, match="other claims 5 dimensions"):
        info_of(replace(contents, tensors=tensors).write(tmp_path / "model.gguf"))


def test_the_first_part_of_a_split_file_may_have_no_tensors(contents, tmp_path):
    contents.write(tmp_path / "model.gguf", split_max_tensors=15, small_first_shard=True)
    assert GgufFile(min(tmp_path.iterdir())).tensors.keys() == contents.tensors.keys()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "there is no file"),
        (b"", "no GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "no GGUF file: it begins with b'version"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version 1"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0), "the limit is 65536"),
    ],
)
def test_a_foreign_file_is_refused(tmp_path, data, message):
    if data is not None:
        (tmp_path / "model.gguf").write_bytes(data)
    with pytest.raises(FatalError, match=message):
        info_of(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "mamba"}, "the architecture mamba"),
        ({"general.type": "adapter"}, "general.type is adapter"),
        ({"llama.pooling_type": 1}, "an embedding model"),
        ({"llama.context_length": None}, "has no llama.context_length"),
        ({"llama.block_count": "2"}, "llama.block_count must be of the type int"),
        ({"llama.attention.head_count": [6, 3]}, "head_count must be one positive number"),
        ({"llama.context_length": 1 << 30}, "context_length is 1073741824, and the limit is"),
        ({"llama.attention.key_length": 1 << 16}, "key_length is 65536, and the limit is"),
        ({"llama.attention.head_count": 96}, "head_count is 96, and the limit is 72"),
        ({"llama.rope.scaling.factor": float("nan")}, "rope.scaling.factor is nan"),
        ({"llama.rope.scaling.type": "other"}, "rope.scaling.type is other"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer of the kind t5"),
        ({"tokenizer.ggml.pre": "viking"}, "the pre-tokenizer viking"),
    ],
)
def test_metadata_that_cannot_be_served_is_refused_by_name(contents, tmp_path, changes, message):
    with pytest.raises(FatalError, match=message):
        info_of(with_metadata(contents, changes).write(tmp_path / "model.gguf"))


def test_an_unserved_type_is_refused_by_name(contents, tmp_path):
    name = "blk.0.ffn_up.weight"
    tensors = contents.tensors | {name: np.zeros((2, 66), np.uint8)}
    path = replace(contents, tensors=tensors, types={name: "IQ2_XXS"}).write(tmp_path / "model.gguf")
    with pytest.raises(FatalError, match=f"{name} has the type IQ2_XXS"):
        info_of(path)


def test_a_split_file_needs_every_part_under_its_name(contents, tmp_path):
    contents.write(tmp_path / "model.gguf", split_max_tensors=15)
    first, second = sorted(tmp_path.iterdir())
    assert info_of(second) == info_of(first)
    second.unlink()
    with pytest.raises(FatalError, match=f"there is no file .*{second.name}"):
        info_of(first)
    with pytest.raises(FatalError, match="one of 2 parts"):
        info_of(first.rename(tmp_path / "model.gguf"))
    with pytest.raises(FatalError, match="name the file"):
        info_of(tmp_path)
