"""A hub or a member in the real service loop, which runs each line of its standard input in its main thread.

Run as `python -m tests.common.bus.scripted_service SETTINGS_JSON`. It prints what happens to it.
"""

import ctypes
import json
import select
import sys
import time
from queue import SimpleQueue

from tests.model_info import MODEL_INFO
from tokenbus_common.bus.address import BusAddress
from tokenbus_common.bus.heartbeat import Heartbeater
from tokenbus_common.bus.service_loop import Core, ServiceLoop, run_hub
from tokenbus_common.logs import configure_logging
from tokenbus_common.protocol.control import HUB, Hello, MemberLeft, Ready, Welcome
from tokenbus_common.settings import BusSettings, ProcessSettings, SharedSettings


def say(text):
    print(text, flush=True)


def hold_gil(seconds):
    """No Python thread runs meanwhile, as in a native call that a busy machine draws out."""
    ctypes.PyDLL(None).sleep(seconds)


def hang():
    time.sleep(3600)


class ScriptedCore(Core):
    def __init__(self, shared, loading):
        self._shared = shared
        self._loading = loading

    def receive(self, sender, message, now):
        match message:
            case Hello():
                return [(sender, Welcome(model=MODEL_INFO, settings=self._shared))]
            case Welcome():
                exec(self._loading)
                return [(HUB, Ready())]
            case Ready():
                say(f"{sender} is ready")
            case MemberLeft():
                say(f"{sender} left: {message.reason}")
        return []

    def tick(self, now):
        readable, _, _ = select.select([sys.stdin], [], [], 0)
        if readable:
            exec(sys.stdin.readline())
        return []

    def reset(self, now):
        say("lost the hub")


def main(role, bus, shared, process, loading):
    shared = SharedSettings(**shared)
    process = ProcessSettings(**process)
    configure_logging(role, process)
    address = BusAddress.parse(BusSettings(**bus))
    heartbeater = Heartbeater(process)
    core = ScriptedCore(shared, loading)
    if role == "scheduler":
        run_hub(core, address, shared, heartbeater, SimpleQueue())
    else:
        ServiceLoop(role, core, address, heartbeater).run()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
