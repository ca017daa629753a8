"""A worker's second start, from the weight cache."""

import os

import pytest
import torch

from tests.gguf_files import SIZES_WITH_WHOLE_BLOCKS, convert, save_storable_model
from tests.models import FAMILY_SETTINGS, logits_of, save_tiny_model
from tests.published import CONFIGS, publish
from tests.worker.workers import start_new_worker
from tokenbus_worker.backends import cpu as cpu_backend
from tokenbus_worker.backends.cpu.extension import SLOWER_BUILDS
from tokenbus_worker.layers.weight_cache import WeightCache
from tokenbus_worker.startup import weight_cache
from tokenbus_worker.startup.builder import ModelBuilder
from tokenbus_worker.startup.kernel_version import compute_kernel_version

TOKEN_IDS = list(range(0, 330, 15))


@pytest.fixture
def cache_dir(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def load(monkeypatch, cache_dir):
    """Starts a worker. Returns its logits, and the numbers of layers that it read from and added to the cache."""
    build_model = ModelBuilder._build_model
    load_layer = WeightCache.load
    logits = []
    caches = set()

    def build_and_run(*arguments):
        model = build_model(*arguments)
        logits.append(logits_of(model, TOKEN_IDS))
        return model

    def note_cache(cache, *arguments):
        caches.add(cache)
        return load_layer(cache, *arguments)

    def start(model, **settings):
        caches.clear()
        start_new_worker(model, **{"weight_cache_dir": cache_dir, "threads": 1, **settings})
        return logits.pop(), sum(cache.num_hits for cache in caches), sum(cache.num_misses for cache in caches)

    monkeypatch.setattr(ModelBuilder, "_build_model", build_and_run)
    monkeypatch.setattr(WeightCache, "load", note_cache)
    return start


def assert_second_start_reads_everything(load, model, **settings):
    first_logits, first_hits, num_layers = load(model, **settings)
    assert first_hits == 0 < num_layers
    logits, hits, misses = load(model, **settings, threads=2)
    assert (hits, misses) == (num_layers, 0)
    assert torch.equal(logits, first_logits)


@pytest.mark.parametrize(
    ("family", "quantize"),
    [("llama", None), ("gpt2", "int8"), ("qwen2", "int4"), ("mixtral", "int4"), ("granitemoe", "int4")],
)
def test_rounded_weights_come_back_with_the_same_bits(load, tmp_path, family, quantize):
    model = save_tiny_model(tmp_path / "model", family, **FAMILY_SETTINGS.get(family, {"hidden_size": 144}))
    assert_second_start_reads_everything(load, model, quantize=quantize)


def test_a_checkpoint_with_act_order_comes_back(load, tiny_model, tmp_path):
    publish(tiny_model, tmp_path / "gptq", tmp_path / "dequantized", CONFIGS["gptq-act-order"])
    assert_second_start_reads_everything(load, tmp_path / "gptq")


def test_a_gguf_file_with_layers_of_several_parts_comes_back(load, tmp_path):
    folder = save_storable_model(tmp_path / "model", **SIZES_WITH_WHOLE_BLOCKS)
    file = convert(folder).with_random_blocks(["Q4_K", "Q6_K"]).write(tmp_path / "model.gguf")
    assert_second_start_reads_everything(load, file)


def test_only_a_damaged_layer_is_rounded_again_and_to_the_same_bits(load, tiny_model, cache_dir):
    first_logits, _, num_layers = load(tiny_model, quantize="int4")
    entry = next(cache_dir.glob("*/*/*"))
    entry.write_bytes(entry.read_bytes()[:-100])
    logits, hits, misses = load(tiny_model, quantize="int4", threads=2)
    assert (hits, misses) == (num_layers - 1, 1)
    assert torch.equal(logits, first_logits)


def test_other_settings_weights_or_code_meet_no_stale_entry(load, tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path / "model")

    def hits(**settings):
        return load(model, **{"quantize": "int4", **settings})[1]

    assert hits() == hits(quantize="int8") == hits(dtype="float16") == 0
    assert hits() > 0
    monkeypatch.setattr(weight_cache, "KERNEL_VERSION", "another")
    assert hits() == 0

    # An edit in place that keeps the size and the mtime, and that the digest's samples miss.
    monkeypatch.setattr("tokenbus_common.model.files.NUM_WEIGHT_SAMPLES", 1)
    hits()
    file = model / "model.safetensors"
    before = file.stat()
    file.write_bytes(file.read_bytes()[:-2] + b"\0\0")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hits() == 0


def test_the_kernels_count_as_code_wherever_they_are_installed(tmp_path, monkeypatch):
    """An editable install has them in site-packages, and the Python files in the checkout."""
    monkeypatch.setattr(cpu_backend, "__path__", [*cpu_backend.__path__, str(tmp_path)])
    monkeypatch.setitem(SLOWER_BUILDS, "other", [])
    digests = set()
    for contents in (b"one layout", b"another"):
        (tmp_path / "_other.so").write_bytes(contents)
        digests.add(compute_kernel_version())
    assert len(digests) == 2


def test_a_size_of_zero_or_an_unusable_folder_only_turns_the_cache_off(load, tiny_model, cache_dir):
    assert load(tiny_model, quantize="int4", weight_cache_size=0)[1:] == (0, 0)
    assert not cache_dir.exists()
    cache_dir.write_text("a file in the folder's place")
    assert load(tiny_model, quantize="int4")[1:] == (0, 0)


def test_fp32_weights_are_not_kept(load, tiny_model):
    assert load(tiny_model, dtype="float32")[1:] == (0, 0)
