"""When old workers give way to new ones that lack room. `tests/simulation/` has the rest of the rollout."""

from unittest.mock import Mock

import pytest

from tokenbus_cli.fleet.config import FleetConfig, ModelConfig
from tokenbus_cli.fleet.rollout import Rollout, Stage
from tokenbus_cli.process.child_group import Failure
from tokenbus_common.settings import BusSettings, ProcessSettings, WorkerSettings


def config_of(digest, **worker):
    model = ModelConfig("chat", "org/chat", BusSettings(bus=f"ipc://{digest}"), digest, worker=WorkerSettings(**worker))
    return FleetConfig([model], ProcessSettings())


def new_stage(config):
    """Only the first generation finds room."""
    failure = None if config.digest == "old" else Failure("no GPU is free", lacks_room=True)
    generation = Mock(config=config, can_serve=not failure, failure=failure, reading_failure=None, held_roles=set())
    return Stage(generation, watch=None)


@pytest.mark.parametrize(
    ("change", "must_drain"),
    [
        ({"kv_cache_tokens": 4096}, False),
        ({"quantize": "int8"}, True),
        ({"deterministic": True}, True),
        ({"disable_custom_kernels": True}, True),
    ],
)
def test_old_workers_drain_first_if_the_new_ones_would_give_another_text(change, must_drain):
    rollout = Rollout(new_stage)
    rollout.apply(config_of("old"))
    rollout.tick(0)
    old = rollout.wanted["chat"]
    rollout.apply(config_of("new", **change))
    rollout.tick(1)
    rollout.tick(2)
    assert old.gives_way_to is rollout.wanted["chat"]
    assert old.generation.held_roles == (set() if must_drain else {"worker"})
