"""Driving a worker's core through its start-up, with no bus."""

from dataclasses import dataclass

from tokenbus_common.model.info import read_model_info
from tokenbus_common.model.opening import open_model_files
from tokenbus_common.protocol.control import HUB, Capacity, InitProcessGroup, RegisterRank, Welcome
from tokenbus_common.settings import ModelSettings, ModelSource, RankSettings, SharedSettings, WorkerSettings
from tokenbus_worker.core import Worker

NUM_BLOCKS = 63  # of a worker from `new_worker`


@dataclass(frozen=True)
class Started:
    registration: RegisterRank
    capacity: Capacity


def new_worker(**settings):
    settings = WorkerSettings(**{"device": "cpu", "kv_cache_tokens": 1000, **settings})
    return Worker(ModelSource(), settings, RankSettings())


def welcome_for(folder, **flags):
    """The welcome of a scheduler that was started with these flags."""
    model_flags = {name: flags.pop(name) for name in ModelSettings.model_fields if name in flags}
    model_info = read_model_info(open_model_files(str(folder), None), "model", ModelSettings(**model_flags))
    return Welcome(model=model_info, settings=SharedSettings(**flags))


def start(worker, welcome):
    """Take the worker from a welcome to ready."""
    [(_, registration)] = worker.receive(HUB, welcome, now=0)
    [(_, ready)] = worker.receive(HUB, InitProcessGroup(rendezvous_id=""), now=0)
    return Started(registration, ready.capacity)


def start_new_worker(folder, **settings):
    return start(new_worker(**settings), welcome_for(folder))
