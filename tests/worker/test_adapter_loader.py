"""When a worker writes an adapter into its slot."""

import shutil

from tests.models import save_adapter
from tests.servers import until
from tests.worker.workers import new_worker, start, welcome_for
from tokenbus_common.protocol.control import HUB
from tokenbus_common.protocol.steps import AdapterLoaded, LoadAdapter
from tokenbus_common.settings import ModelSource
from tokenbus_worker.adapter_loader import AdapterLoader


def test_a_slot_is_written_after_the_earlier_steps_and_only_from_unchanged_files(tiny_model, tmp_path):
    for seed, name in enumerate(["old", "new"]):
        save_adapter(tmp_path / name, tiny_model, seed=seed)
    welcome = welcome_for(tiny_model, max_loras=1, lora_adapters=f"mine={tmp_path / 'old'}")
    load = LoadAdapter(slot=0, adapter=welcome.model.adapters[0])
    worker = new_worker()
    start(worker, welcome)

    loader = AdapterLoader(ModelSource())
    loader.start(load, worker._loaded.lora_slots, num_received_steps=2)
    until(lambda: loader.poll_timeout() == 0)
    assert loader.tick(num_launched_steps=1) == []
    assert loader.tick(num_launched_steps=2) == [(HUB, AdapterLoaded(slot=0))]

    shutil.copytree(tmp_path / "new", tmp_path / "old", dirs_exist_ok=True)
    worker.receive(HUB, load, now=0)
    until(lambda: worker.poll_timeout() == 0)
    [(_, loaded)] = worker.tick(now=0)
    assert "have changed since the server read them" in loaded.failure
