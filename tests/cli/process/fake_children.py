"""A real fleet in a thread, whose children run the test's script in place of a service."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tokenbus_cli.fleet import fleet
from tokenbus_cli.fleet.config import FleetConfig, ModelConfig
from tokenbus_cli.process import child_group, supervisor, topology
from tokenbus_common.settings import BusSettings, ProcessSettings, Replicas

# The script is the child's sitecustomize. `number` counts the starts of one child, from 1.
PRELUDE = """
import json, os, pathlib, signal, sys, time
spec = json.loads(sys.stdin.readline())
role = spec["role"]
group = spec["ranks"]["master_port"]
rank = spec["ranks"]["rank"]
starts = pathlib.Path(__file__).with_name(f"{role}-{group}-{rank}")
with starts.open("a") as file:
    file.write("x")
number = starts.stat().st_size

def report(**fields):
    os.write(0, json.dumps(fields).encode() + b"\\n")

def beat(ready=True):
    while True:
        report(ready=ready, timeout=60)
        time.sleep(0.05)

def die(signum=signal.SIGKILL):
    os.kill(os.getpid(), signum)
"""


class FakeChildren:
    def __init__(self, folder, monkeypatch):
        self.announced = threading.Event()
        self.health_file = folder / "health"
        self._folder = folder
        self._handlers = {}
        monkeypatch.setenv("PYTHONPATH", str(folder))
        monkeypatch.setattr(fleet.signal, "signal", self._handlers.__setitem__)
        monkeypatch.setattr(child_group, "MAX_RESTART_DELAY", 0.05)
        monkeypatch.setattr(supervisor, "POLL_INTERVAL", 0.05)
        monkeypatch.setattr(topology, "_free_ports", lambda num_ports: range(1, 1 + num_ports))

    def num_starts(self, role, group=None, rank=0):
        """Worker groups are numbered from 1."""
        return sum(file.stat().st_size for file in self._folder.glob(f"{role}-{group or '*'}-{rank}"))

    @contextmanager
    def supervise(self, roles, script, **replicas):
        """Yields the future of `Fleet.run`, and stops the fleet afterwards."""
        (self._folder / "sitecustomize.py").write_text(PRELUDE + script)
        model = ModelConfig("model", "model", BusSettings(), replicas=Replicas(**replicas))
        config = FleetConfig([model], ProcessSettings(health_file=self.health_file))
        made = fleet.Fleet(config, None, frozenset(roles), self._folder)
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(made.run, lambda _: self.announced.set())
            try:
                yield running
            finally:
                self._handlers[signal.SIGTERM](signal.SIGTERM, None)
