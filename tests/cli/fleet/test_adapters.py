"""Adapters that no worker could serve are named when they are read, and the earlier ones stay."""

import json
import time
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.numpy import save_file

from tokenbus_cli.fleet.generation import Generation, Host
from tokenbus_cli.fleet.reader import CommandLine, read_config
from tokenbus_cli.fleet.rollout import Rollout, Stage
from tokenbus_cli.main import app
from tokenbus_common.errors import FatalError
from tokenbus_common.settings import ProcessSettings

NUM_EXPERTS = 8
STACKED = {"target_parameters": ["mlp.experts.down_proj"]}


def write_adapter(folder, layer="self_attn.q_proj", num_rows=4, stack="layers", **config):
    """`num_rows` is that of `lora_A`: the rank, or for stacked experts the sum of their ranks."""
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": num_rows} | config))
    tensors = {f"base_model.model.model.{stack}.0.{layer}.lora_A.weight": np.zeros((num_rows, 2), np.float32)}
    save_file(tensors, folder / "adapter_model.safetensors")


def write_config(folder, model, lines, source="poet"):
    file = folder / "tokenbus.toml"
    file.write_text(f'[models.chat]\nmodel = "{model}"\n{lines}\nadapters.poet = "./{source}"')
    return file


class Supervised:
    """A real rollout and generation, whose children are not started."""

    def __init__(self, file):
        supervisor = Mock()
        supervisor.add.return_value.has_ended = False
        supervisor.add.return_value.failure = None
        host = Host(supervisor, frozenset({"scheduler"}), ProcessSettings(), file.parent)
        self.command = CommandLine({}, config_file=file, private_bus="ipc:///tmp/private")
        self.rollout = Rollout(lambda config: Stage(Generation(config, host), watch=None))
        self.rollout.apply(read_config(self.command))
        self.run_until(lambda: self.rollout.wanted["chat"].has_served)

    def run_until(self, condition):
        deadline = time.monotonic() + 10
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)
            self.rollout.tick(time.monotonic())

    def adapters(self):
        return self.rollout.wanted["chat"].generation.reading.welcome.model.adapters


@pytest.mark.parametrize(
    ("adapter", "cause"),
    [
        ({"num_rows": 16}, None),
        ({"num_rows": 17, "stack": "visual.blocks"}, None),
        ({"num_rows": 17}, "rank 17 in .*q_proj, but --max-lora-rank is 16"),
        ({"num_rows": 17, "r": 4, "rank_pattern": {"q_proj": 17}}, "rank 17 in .*q_proj"),
        ({"num_rows": 4, "r": 64, "rank_pattern": {"q_proj": 4}}, None),
        ({"layer": "mlp.shared_experts.up_proj"}, None),
        ({"layer": "mlp.experts.3.up_proj"}, "rank 4 in .*up_proj, but --max-expert-lora-rank is 2"),
        ({"layer": "mlp.experts", "num_rows": 2 * NUM_EXPERTS, "r": 2, **STACKED}, None),
        ({"layer": "mlp.experts", "num_rows": 3 * NUM_EXPERTS, "r": 3, **STACKED}, "rank 3 in .*experts.down_proj"),
        ({"layer": "mlp.experts", "num_rows": 16, "rank_pattern": {"experts.down_proj": 2}, **STACKED}, None),
        ({"layer": "mlp.experts", "rank_pattern": {"(": 2}, **STACKED}, "cannot read the adapter poet"),
    ],
)
def test_check_refuses_an_adapter_that_is_too_wide_for_the_slots(tiny_model, tmp_path, adapter, cause):
    write_adapter(tmp_path / "poet", **adapter)
    file = write_config(tmp_path, tiny_model, "max-loras = 1\nmax-expert-lora-rank = 2")
    if cause:
        with pytest.raises(FatalError, match=cause):
            app(["check", str(file)])
        write_config(tmp_path, tiny_model, "")
    app(["check", str(file)])


@pytest.mark.parametrize(("is_broken", "cause"), [(False, "rank 17"), (True, "cannot read the adapter poet")])
def test_a_wrong_replacement_is_named_and_the_old_adapter_stays(tiny_model, tmp_path, is_broken, cause):
    write_adapter(tmp_path / "poet")
    write_adapter(tmp_path / "later", num_rows=17)
    if is_broken:
        (tmp_path / "later" / "adapter_model.safetensors").write_bytes(b"no tensors")
    supervised = Supervised(write_config(tmp_path, tiny_model, "max-loras = 1"))
    adapters = supervised.adapters()
    write_config(tmp_path, tiny_model, "max-loras = 1", source="later")
    supervised.rollout.apply(read_config(supervised.command))
    supervised.run_until(supervised.rollout.failures)
    assert cause in supervised.rollout.failures()["chat"]
    assert supervised.adapters() == adapters


def test_a_hangup_names_overwritten_files_that_no_slot_can_take(tiny_model, tmp_path):
    write_adapter(tmp_path / "poet")
    supervised = Supervised(write_config(tmp_path, tiny_model, ""))
    adapters = supervised.adapters()
    write_adapter(tmp_path / "poet", num_rows=8)
    supervised.rollout.retry()
    supervised.run_until(supervised.rollout.failures)
    assert "poet have changed" in supervised.rollout.failures()["chat"]
    assert supervised.adapters() == adapters

    write_adapter(tmp_path / "poet")
    supervised.rollout.retry()
    supervised.run_until(lambda: not supervised.rollout.failures())
