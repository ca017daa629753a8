"""A recorded incident: a small KV cache makes two tenants' requests preempt each other, and then the worker is lost.

`python -m tests.scheduler.record.incident` stores its record for a new format version. A stored one is never replaced.
"""

import tempfile
from pathlib import Path
from unittest import mock

from benchmarks.fake_worker import FakeWorker
from tests.model_info import WELCOME
from tokenbus_common.protocol.codec import decode, encode
from tokenbus_common.protocol.control import HUB, PROTOCOL, Capacity, Hello, MemberInfo, MemberLeft, Ready
from tokenbus_common.protocol.records import Route
from tokenbus_common.protocol.request import SamplingParams
from tokenbus_common.protocol.scheduling import Submit
from tokenbus_scheduler.core import Scheduler
from tokenbus_scheduler.record.file_format import FORMAT_VERSION
from tokenbus_scheduler.record.recorder import Recorder

OWN_INFO = MemberInfo(role="scheduler", id=HUB, host="head", pid=10)
CAPACITY = Capacity(num_blocks=6, max_batch_size=4, max_batch_tokens=64)
SECRET_TOKEN_ID = 177
SECONDS_PER_MESSAGE = 0.5


def stored_record(version):
    return Path(__file__).with_name(f"version_{version}.record")


def new_recorder(folder, max_bytes=1 << 30):
    with mock.patch("time.monotonic", return_value=0.0):  # The incident's clock starts at 0.
        return Recorder(folder, max_bytes, WELCOME, OWN_INFO)


def run_incident(recorder, after_message=lambda: None):
    """Returns all messages that the scheduler has sent."""
    scheduler = Scheduler(WELCOME, OWN_INFO)
    workers = {name: FakeWorker(name, CAPACITY) for name in ("first", "second")}
    inbox = []
    sent = []
    now = 0.0

    def send(outbox):
        for receiver, message in outbox:
            recorder.on_send(receiver, encode(message))
            sent.append(message)
            if receiver in workers:
                inbox.extend((receiver, answer) for _, answer in workers[receiver].receive(HUB, message, now))

    def run(*messages, until=lambda: False):
        nonlocal now
        inbox[:] = messages
        while inbox and not until():
            sender, message = inbox.pop(0)
            now += SECONDS_PER_MESSAGE
            recorder.on_receive(sender, message, encode(message), now)
            send(scheduler.receive(sender, decode(encode(message)), now))
            recorder.on_tick(now)
            send(scheduler.tick(now))
            after_message()

    for role, pid in [("gateway", 11), ("detokenizer", 12)]:
        run((role, Hello(protocol=PROTOCOL, role=role, host="head", pid=pid)), (role, Ready()))
    run(("first", Hello(protocol=PROTOCOL, role="worker", host="gpu-1", pid=21)))
    submits = [("tokenizer", _submit(attempt)) for attempt in range(2)]
    run(*submits, until=lambda: any(getattr(message, "event", "") == "preempted" for message in sent))
    run(("first", MemberLeft(reason="its connection\x1b[2J\nclosed")))
    run(("second", Hello(protocol=PROTOCOL, role="worker", host="gpu-2", pid=22)))
    return sent


def _submit(attempt):
    names = {"request_id": f"r{attempt}", "tenant": f"t{attempt}"}
    return Submit(
        route=Route(attempt=attempt, gateway="gateway", detokenizer="detokenizer", **names),
        prompt_token_ids=[SECRET_TOKEN_ID] * 28,
        output_token_ids=[],
        sampling=SamplingParams(max_tokens=24, stop=["secret"]),
        stop_token_ids=[],
        recovery_timeout=60,
    )


def main():
    with tempfile.TemporaryDirectory() as folder, mock.patch("time.time", return_value=0.0):
        recorder = new_recorder(Path(folder))
        run_incident(recorder, after_message=recorder._write_queued)  # so that there are blocks of both kinds
        recorder.close()
        with stored_record(FORMAT_VERSION).open("xb") as file:
            file.write(recorder.path.read_bytes())


if __name__ == "__main__":
    with mock.patch("tokenbus_scheduler.record.recorder.WRITE_INTERVAL_SECONDS", None):
        main()
