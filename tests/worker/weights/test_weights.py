import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.published import CONFIGS, compressed, floats, packed, publish, quantize
from tokenbus_common.errors import FatalError
from tokenbus_worker.weights import heap
from tokenbus_worker.weights.checkpoint import RandomCheckpoint, SafetensorsCheckpoint
from tokenbus_worker.weights.cutting import join_rows, take_columns, take_rows
from tokenbus_worker.weights.quantization import rtn
from tokenbus_worker.weights.quantization.formats import choose_format
from tokenbus_worker.weights.quantization.rtn import quantize_rtn
from tokenbus_worker.weights.quantization.weight import GROUP_SIZES


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.fixture
def store(tmp_path):
    def store(tensors, config=None, dtype=None):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors"
        save_file(tensors, path)
        return SafetensorsCheckpoint([path], dtype, config)

    return store


@pytest.fixture
def quantized(store):
    def quantized(kind, weight, /, config=None, **changes):
        parts, dense = quantize(weight, CONFIGS[kind])
        tensors = {f"up.{part}": value for part, value in (parts | changes).items() if value is not None}
        return store(tensors | {"head.weight": noise(3, 5).bfloat16()}, CONFIGS[kind] | (config or {})), dense

    return quantized


def check_form(weight):
    assert weight.group_size in GROUP_SIZES
    assert weight.codes.dtype == torch.uint8
    assert weight.codes.shape[1] == weight.scales.shape[1] * weight.group_size
    assert weight.scales.dtype == (torch.float32 if weight.type == "fp8" else torch.float16)
    assert weight.zeros is None if weight.type == "fp8" else weight.zeros.dtype == torch.float16
    assert weight.type != "int4" or weight.codes.max() < 16
    if weight.input_perm is not None:
        assert weight.input_perm.dtype == torch.int32
        assert sorted(weight.input_perm[weight.input_perm >= 0].tolist()) == list(range(weight.in_features))


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_published_layer_is_read_cut_and_joined_exactly(quantized, kind):
    original = noise(40, 168)
    original[3] = original[3].abs()  # a zero of 0, which GPTQ stores as -1
    checkpoint, dense = quantized(kind, original)
    assert (dense - original).norm() < 0.15 * original.norm()
    assert (checkpoint.dtype, checkpoint.num_weights()) == (torch.bfloat16, 40 * 168 + 15)
    assert checkpoint.has("up.weight")
    assert not checkpoint.has("up.bias")
    assert checkpoint.differ("up.weight", "head.weight")
    assert torch.equal(checkpoint.linear("head", 3, 5), noise(3, 5).bfloat16())
    weight = checkpoint.linear("up", 40, 168)
    assert weight.type == checkpoint.quant_type
    assert take_columns(weight, range(168)) is weight
    for got, expected in [
        (weight, dense),
        (take_rows(weight, [range(30, 37), range(2, 5)]), torch.cat([dense[30:37], dense[2:5]])),
        *((take_columns(weight, range(a, b)), dense[:, a:b]) for a, b in [(0, 84), (84, 168), (64, 128), (31, 32)]),
        (take_columns(take_columns(weight, range(5, 150)), range(20, 99)), dense[:, 25:104]),
        (join_rows([weight, take_rows(weight, [range(4)])]), torch.cat([dense, dense[:4]])),
    ]:
        check_form(got)
        assert torch.equal(got.dequantize(), expected)


@pytest.mark.parametrize(
    ("kind", "inputs", "size", "columns", "in_order"),
    [
        ("awq", 96, 32, 96, True),
        ("gptq-8", 256, 128, 256, True),
        ("gptq-8", 192, 64, 192, True),
        ("fp8", 120, 128, 128, True),
        ("gptq-v2", 48, 32, 64, False),
        ("gptq-act-order", 96, 32, 96, False),
    ],
)
def test_groups_take_the_smallest_form(quantized, kind, inputs, size, columns, in_order):
    weight = quantized(kind, noise(8, inputs))[0].linear("up", 8, inputs)
    assert (weight.group_size, weight.codes.shape[1], weight.input_perm is None) == (size, columns, in_order)


def test_what_cannot_be_joined_is_refused_or_widened(quantized):
    ordered, shuffled = (quantized(kind, noise(8, 64))[0].linear("up", 8, 64) for kind in ("gptq", "gptq-act-order"))
    assert join_rows([ordered]) is ordered
    with pytest.raises(FatalError, match="act-order"):
        join_rows([ordered, shuffled])
    with pytest.raises(FatalError, match="int4 and int8"):
        join_rows([ordered, quantize_rtn(noise(8, 64), "int8")])
    plain = noise(2, 64).half()
    assert torch.equal(join_rows([shuffled, plain]), torch.cat([shuffled.dequantize().half(), plain]))


@pytest.mark.parametrize(
    ("config", "setting"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method"),
        (CONFIGS["awq"] | {"version": "gemv"}, "version"),
        (CONFIGS["awq"] | {"bits": 8}, "bits"),
        (CONFIGS["awq"] | {"zero_point": False}, "zero_point"),
        (CONFIGS["gptq"] | {"bits": 3}, "bits"),
        (CONFIGS["gptq"] | {"group_size": 0}, "group_size"),
        (CONFIGS["gptq"] | {"checkpoint_format": "marlin"}, "checkpoint_format"),
        (CONFIGS["gptq-v2"] | {"format": "gptq"}, "disagree"),
        (CONFIGS["gptq"] | {"dynamic": {"+:.*up": {"bits": 8}}}, "dynamic"),
        (CONFIGS["fp8"] | {"fmt": "e5m2"}, "fmt"),
        (CONFIGS["compressed-int4"] | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (CONFIGS["compressed-int4"] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (compressed("nvfp4-pack-quantized", strategy="channel"), "format"),
        (compressed("naive-quantized", strategy="channel"), "format"),
        (floats(strategy="block"), "block_structure"),
        (packed(2, strategy="channel"), "num_bits"),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_refused_by_name(config, setting):
    with pytest.raises(FatalError, match=setting):
        choose_format(config)


def test_settings_that_change_nothing_pass():
    choose_format(CONFIGS["gptq"] | {"dynamic": {"-:.*gate": {}}, "is_marlin_format": False, "damp_percent": 0.1})
    choose_format(CONFIGS["compressed-int4"] | {"transform_config": {}, "sparsity_config": {}, "ignore": ["lm_head"]})


@pytest.mark.parametrize(
    ("kind", "changes", "complaint"),
    [
        ("awq", {"config": {"group_size": 64}}, "up.qzeros has the shape"),
        ("awq", {"scales": torch.full((2, 8), 1e6)}, "fp16"),
        ("awq", {"act.scales": torch.ones(8)}, "up.act.scales"),
        ("gptq-act-order", {"g_idx": None}, "lack up.g_idx"),
        ("gptq", {"g_idx": torch.full((64,), 2)}, "g_idx names groups"),
        ("fp8", {"weight_scale": None}, "lack up.weight_scale"),
        ("fp8", {"weight": torch.zeros(8, 64, dtype=torch.float8_e5m2)}, "e5m2"),
    ],
)
def test_tensors_that_belie_the_config_are_refused(quantized, kind, changes, complaint):
    with pytest.raises(FatalError, match=complaint):
        quantized(kind, noise(8, 64), **changes)[0].linear("up", 8, 64)


def test_codes_are_never_taken_for_weights(store, quantized):
    with pytest.raises(FatalError, match="quantization_config"):
        store({"up.qweight": torch.zeros(2, 2, dtype=torch.int32), "head.weight": noise(2, 2)})
    with pytest.raises(FatalError, match="I8"):
        store({"up.weight": torch.zeros(2, 2, dtype=torch.int8)})
    with pytest.raises(FatalError, match="is quantized"):
        quantized("fp8", noise(8, 64))[0].tensor("up.weight", (8, 64))


def test_a_published_model_has_a_plain_twin(tmp_path):
    source, target, twin = (tmp_path / name for name in ("source", "target", "twin"))
    source.mkdir()
    (source / "config.json").write_text("{}")
    save_file({"up_proj.weight": noise(8, 64), "head.weight": noise(3, 5)}, source / "model.safetensors")
    publish(source, target, twin, CONFIGS["awq"])
    config = json.loads((target / "config.json").read_text())["quantization_config"]
    coded = SafetensorsCheckpoint([target / "model.safetensors"], None, config).linear("up_proj", 8, 64)
    plain = SafetensorsCheckpoint([twin / "model.safetensors"], None).linear("up_proj", 8, 64)
    assert torch.equal(coded.dequantize(), plain)


@pytest.mark.parametrize(
    ("stored", "asked"),
    [
        ("model.language_model.up", "model.up"),
        ("language_model.model.up", "model.up"),
        ("language_model.lm_head", "lm_head"),
        ("transformer.wte", "wte"),
        ("wte", "transformer.wte"),
    ],
)
def test_names_are_the_text_models(store, stored, asked):
    towers = {f"{name}.weight": noise(4, 4).half() for name in ("model.visual.up", "vision_tower.up", "mtp.fc")}
    checkpoint = store({f"{stored}.weight": noise(2, 3)} | towers)
    assert (checkpoint.dtype, checkpoint.num_weights(), checkpoint.quant_type) == (torch.float32, 6, None)
    assert torch.equal(checkpoint.linear(asked, 2, 3), noise(2, 3))


def test_a_tensor_keeps_its_type_and_is_checked(store):
    tensors = {"a.weight": noise(2, 3), "b.weight": noise(2, 3), "c.weight": -noise(2, 3)}
    checkpoint = store(tensors, dtype=torch.float16)
    assert checkpoint.tensor("a.weight", (2, 3)).dtype == torch.float32
    assert checkpoint.linear("a", 2, 3).dtype == torch.float16
    assert [checkpoint.differ("a.weight", f"{other}.weight") for other in "bcd"] == [False, True, False]
    with pytest.raises(FatalError, match=r"config.json says \(3, 2\)"):
        checkpoint.tensor("a.weight", (3, 2))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
def test_a_file_is_mapped_for_as_long_as_its_tensor_lives(store, tmp_path):
    checkpoint = store({"a.weight": noise(64, 64)})
    tensor = checkpoint.tensor("a.weight", (64, 64))
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    del tensor
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_random_weights_depend_on_their_names_alone():
    one, other = (RandomCheckpoint(torch.float32, torch.device("cpu")) for _ in range(2))
    assert torch.equal(one.linear("up", 4, 8), other.tensor("up.weight", (4, 8)))
    shapes = [("norm.weight", (64,)), ("up.bias", (64,)), ("conv.weight", (64, 1, 3))]
    assert [one.tensor(*shape).mean().round() for shape in shapes] == [1, 0, 0]


@pytest.mark.parametrize(("code_type", "most"), [("int8", 0.007), ("int4", 0.077)])
@pytest.mark.parametrize(("shape", "int8_size"), [((1, 1), 64), ((7, 33), 64), ((64, 380), 128), ((3, 1030), 128)])
def test_rounding_picks_the_nearest_codes_in_any_chunks(monkeypatch, code_type, most, shape, int8_size):
    original, size = noise(*shape), int8_size if code_type == "int8" else 32
    weight = quantize_rtn(original, code_type)
    assert torch.equal(original, noise(*shape))
    check_form(weight)
    assert (weight.shape, weight.group_size) == (shape, size)
    error = (weight.dequantize() - original).abs()
    assert error.norm() < most * original.norm()
    scales, zeros = (t.float().repeat_interleave(size, 1)[:, : shape[1]] for t in (weight.scales, weight.zeros))
    for code in range(256 if code_type == "int8" else 16):
        assert (error <= (scales * (code - zeros) - original).abs() + 1e-5).all()
    monkeypatch.setattr(rtn, "CPU_CHUNK", 1000)
    assert torch.equal(quantize_rtn(original, code_type).dequantize(), weight.dequantize())


@pytest.mark.parametrize(("code_type", "most"), [("int8", 0.01), ("int4", 0.15)])
def test_rounding_takes_extreme_groups(code_type, most):
    row = noise(128)
    rows = [0 * row, 0 * row + 3.3, 0 * row - 6e4, 100 + row / 1e3, row * 1e-5, row * 1e-30, row * 1e5]
    original = torch.stack(rows)
    dense = quantize_rtn(original, code_type).dequantize()
    assert not dense[0].any()
    assert ((dense - original).abs().amax(1) <= most * original.abs().amax(1) + 1e-7).all()
    assert quantize_rtn(row[None] * 1e37, code_type).dequantize().isfinite().all()


def test_a_tensor_is_read_without_the_header(store, tmp_path):
    checkpoint = store({"a.weight": noise(8, 8), "b.weight": noise(3, 5).half()})
    with next(tmp_path.iterdir()).open("r+b") as file:
        file.write(bytes(64))
    assert torch.equal(checkpoint.tensor("b.weight", (3, 5)), noise(3, 5).half())


def test_a_tensor_may_lie_unaligned(tmp_path):
    header = json.dumps({"a.weight": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}}).encode().ljust(101)
    (path := tmp_path / "odd").write_bytes(len(header).to_bytes(8, "little") + header + noise(2, 3).numpy().tobytes())
    assert torch.equal(SafetensorsCheckpoint([path], None).tensor("a.weight", (2, 3)), noise(2, 3))


def test_the_heap_is_swept_by_the_bytes_read_and_not_for_each_tensor(store, monkeypatch):
    sweeps = []
    monkeypatch.setattr(heap, "SWEEP_BYTES", 512)
    monkeypatch.setattr(heap.ctypes, "CDLL", lambda _: type("Libc", (), {"malloc_trim": sweeps.append}))
    checkpoint = store({"a.weight": noise(8, 8)})
    for _ in range(5):
        checkpoint.tensor("a.weight", (8, 8))
    assert len(sweeps) == 2
