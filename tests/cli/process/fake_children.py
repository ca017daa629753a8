"""A real supervisor in a thread, whose children run the test's script in place of a service."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tokenbus_cli.process import supervisor
from tokenbus_cli.process.service import ServiceSpec
from tokenbus_common.settings import BusSettings, ProcessSettings, RankSettings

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
        monkeypatch.setattr(supervisor.signal, "signal", self._handlers.__setitem__)
        monkeypatch.setattr(supervisor, "MAX_RESTART_DELAY", 0.05)
        monkeypatch.setattr(supervisor, "POLL_INTERVAL", 0.05)

    def spec(self, role, group=1, rank=0):
        ranks = RankSettings(master_port=group, rank=rank, world_size=2)
        process = ProcessSettings(health_file=self.health_file)
        return ServiceSpec(role=role, process=process, bus=BusSettings(), ranks=ranks)

    def num_starts(self, role, group=1, rank=0):
        file = self._folder / f"{role}-{group}-{rank}"
        return file.stat().st_size if file.exists() else 0

    def supervisor(self, specs, script):
        (self._folder / "sitecustomize.py").write_text(PRELUDE + script)
        return supervisor.Supervisor(specs)

    def supervise(self, specs, script):
        return self.run(self.supervisor(specs, script))

    @contextmanager
    def run(self, made):
        """Yields the future of `Supervisor.run`, and stops the supervisor afterwards."""
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(made.run, self.announced.set)
            try:
                yield running
            finally:
                self._handlers[signal.SIGTERM](signal.SIGTERM, None)
