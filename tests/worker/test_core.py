"""A worker's start-up, and what it does when a step goes wrong."""

import json
import shutil
import sys

import pytest
import torch
from structlog.testing import capture_logs

from tests.models import FAMILY_SETTINGS
from tests.published import CONFIGS, publish
from tokenbus_common.bus.connection import ConnectionLostError
from tokenbus_common.errors import FatalError
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.control import InitProcessGroup, Welcome
from tokenbus_common.settings import ModelSettings, ModelSource, RankSettings, SharedSettings, WorkerSettings
from tokenbus_worker.backends.cpu import CpuBackend
from tokenbus_worker.core import Worker
from tokenbus_worker.devices.claims import claim
from tokenbus_worker.devices.cpu import CpuDevice
from tokenbus_worker.startup.memory import count_blocks, count_states
from tokenbus_worker.startup.warmup import dummy_steps
from tokenbus_worker.weights.quantization.weight import QuantizedWeight


def join(worker, folder):
    card = ModelFiles(str(folder), None).model_info("model", ModelSettings())
    ((_, offer),) = worker.receive("", Welcome(model=card, settings=SharedSettings()), 0)
    ((_, ready),) = worker.receive("", InitProcessGroup(rendezvous_id=""), 0)
    return offer, ready.capacity


def worker(**settings):
    return Worker(
        ModelSource(), WorkerSettings(**{"device": "cpu", "kv_cache_tokens": 1000, **settings}), RankSettings()
    )


def test_the_cpu_kernels_are_the_default_and_the_flags_choose_others(tiny_model):
    offer, capacity = join(worker(), tiny_model)
    assert (offer.numerics_id[:4], "bfloat16" in offer.numerics_id, capacity.num_blocks) == ("cpu/", True, 63)
    offer, _ = join(worker(disable_custom_kernels=True, dtype="float16"), tiny_model)
    assert (offer.numerics_id.split()[0], offer.numerics_id.split()[-2]) == ("reference", "float16")


def test_without_its_kernels_it_runs_on_reference_and_says_why(tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenbus_worker.backends.cpu._portable", None)
    with capture_logs() as lines:
        assert join(worker(), tiny_model)[0].numerics_id.startswith("reference")
    assert "compiler" in lines[0]["cause"]
    with pytest.raises(FatalError, match="not built"):
        join(worker(backend="cpu"), tiny_model)


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [("activate", lambda self, x, *_: x), ("sample", lambda self, x, _: x.argmax(1).int())],
)
def test_wrong_kernels_are_refused(tiny_model, monkeypatch, kernel, fault):
    monkeypatch.setattr(CpuBackend, kernel, fault)
    with pytest.raises(FatalError, match="--disable-custom-kernels"):
        join(worker(), tiny_model)


def test_running_out_of_memory_makes_it_join_again_with_smaller_steps(tiny_model, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    join(core := worker(), tiny_model)
    step = next(dummy_steps([101], 333, 63))
    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "activate", exhausted)
        with pytest.raises(ConnectionLostError, match="out of memory"):
            core.receive("", step, 0)
    core.reset(0)
    assert join(core, tiny_model)[1].max_batch_tokens == 50
    core.receive("", next(dummy_steps([51], 333, 63)), 0)
    assert core.tick(0)[0][1].number == 0


def test_a_gap_in_the_steps_breaks_the_link(tiny_model):
    join(core := worker(), tiny_model)
    with pytest.raises(ConnectionLostError, match="step 1 came where 0 was due"):
        core.receive("", list(dummy_steps([5], 333, 63))[1], 0)


def test_weights_that_do_not_fit_are_refused_with_the_figures(tiny_model, monkeypatch):
    monkeypatch.setattr(CpuDevice, "room", lambda *_: 1000)
    with pytest.raises(FatalError, match=r"does not fit.* GiB.*--tensor-parallel"):
        join(worker(), tiny_model)


@pytest.mark.parametrize(
    ("room", "usual", "longest", "blocks"),
    [(10_000, 2000, 16, 20), (10_000, 2000, 800, 50), (1100, 2000, 800, 10), (10_000, None, 16, 99)],
)
def test_the_default_cache_grows_for_one_full_request_but_never_past_the_room(room, usual, longest, blocks):
    assert count_blocks(100, room, usual, longest, None) == blocks


def test_a_cache_that_is_asked_for_and_does_not_fit_is_refused():
    with pytest.raises(FatalError, match="--kv-cache-tokens"):
        count_blocks(100, 1000, None, 16, asked_tokens=160)


def test_each_claim_takes_another_gpu_until_none_is_left(tmp_path):
    assert [claim(tmp_path, ["a", "b"]), claim(tmp_path, ["b", "c"]), claim(tmp_path, ["a", "b", "d"])] == [0, 0, 2]
    with pytest.raises(FatalError, match="more worker processes than GPUs"):
        claim(tmp_path, ["a", "b"])


@pytest.mark.parametrize(("room", "states", "batch_size"), [(10**6, 136, 64), (2000, 9, 6), (600, 2, 1)])
def test_the_state_cache_always_leaves_a_place_for_a_snapshot(room, states, batch_size):
    assert count_states(10, 100, room, 64, None) == (states, batch_size)


def test_the_state_cache_takes_what_an_explicit_kv_cache_leaves():
    assert count_states(10, 100, 2000, 64, asked_tokens=16 * 149) == (4, 2)
    with pytest.raises(FatalError, match=r"state cache does not fit.*--kv-cache-tokens"):
        count_states(10, 100, 2000, 64, asked_tokens=16 * 180)
    with pytest.raises(FatalError, match="KV cache does not fit"):
        count_states(10, 100, 2000, 64, asked_tokens=16 * 200)


def test_wrong_fp8_products_are_refused(tiny_model, tmp_path, monkeypatch):
    def faulty(self, weight, bias):
        return matrix(self, weight.dequantize().flip(0) if isinstance(weight, QuantizedWeight) else weight, bias)

    publish(tiny_model, tmp_path / "fp8", tmp_path / "twin", CONFIGS["fp8"])
    join(worker(), tmp_path / "fp8")
    matrix = CpuBackend.pack_matrix
    monkeypatch.setattr(CpuBackend, "pack_matrix", faulty)
    with pytest.raises(FatalError, match="--disable-custom-kernels"):
        join(worker(), tmp_path / "fp8")


def test_more_swap_space_than_the_host_has_is_refused(tiny_model):
    with pytest.raises(FatalError, match="--swap-space is 60000 GiB"):
        join(worker(swap_space=60000), tiny_model)


def test_pairs_that_cannot_work_are_refused_before_any_weights_are_read(tiny_model, tmp_path, monkeypatch):
    def variant(name, **changes):
        config = shutil.copytree(tiny_model, tmp_path / name) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        return str(config.parent)

    recurrent = variant("lfm2", model_type="lfm2", **FAMILY_SETTINGS["lfm2"])
    coded, borrowed = variant("awq", quantization_config=CONFIGS["awq"]), variant("olmo", model_type="olmo2")
    other = variant("other", vocab_size=400)
    (tmp_path / "other/tokenizer.json").unlink()
    monkeypatch.setattr("tokenbus_worker.startup.builder.SafetensorsCheckpoint", None)
    for model, settings, cause in [
        (recurrent, {"speculate": 2}, "recurrent"),
        (coded, {"quantize": "int8"}, "ordinary weights"),
        (borrowed, {"cuda_graphs": "1"}, "--cuda-graphs"),
        (tiny_model, {"speculate": 2, "draft_model": recurrent}, "recurrent"),
        (tiny_model, {"speculate": 2, "draft_model": other}, "vocabulary"),
        (tiny_model, {"speculate": 2, "draft_model": coded, "quantize": "int8"}, "--draft-model .* are int4"),
        (tiny_model, {"speculate": 2, "draft_model": borrowed, "cuda_graphs": "1"}, "--cuda-graphs .* --draft-model"),
    ]:
        with pytest.raises(FatalError, match=cause):
            join(worker(**settings), model)
