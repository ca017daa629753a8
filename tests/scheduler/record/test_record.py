import errno
import io
import os
import subprocess
import threading
import zlib

import msgpack
import pytest
from structlog.testing import capture_logs

from tests.scheduler.record.incident import SECRET_TOKEN_ID, new_recorder, run_incident, stored_record
from tests.servers import COMMAND
from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.codec import encode
from tokenbus_common.protocol.steps import Step
from tokenbus_scheduler.core import Scheduler
from tokenbus_scheduler.record import file_format, reader
from tokenbus_scheduler.record import recorder as recorder_module
from tokenbus_scheduler.record.reader import RecordError, RecordReader
from tokenbus_scheduler.record.replay import replay_record

INCIDENT_LINES = [
    "worker first (host gpu-1, pid 21) is ready",
    " was preempted",
    r"worker first (host gpu-1, pid 21) was lost: its connection\x1b[2J\nclosed",
    "request r0 lost its worker, and was queued again",
    "worker second (host gpu-2, pid 22) joined",
    "request r1 was slow: finished after ",
    "the record ends: the scheduler was stopped",
]


@pytest.fixture(autouse=True)
def blocks_on_demand(monkeypatch):
    """The writer's thread waits for the record's end, so a test decides where the blocks end."""
    monkeypatch.setattr(recorder_module, "WRITE_INTERVAL_SECONDS", None)


@pytest.fixture
def incident(tmp_path):
    recorder = new_recorder(tmp_path / "records")
    sent = run_incident(recorder, after_message=recorder._write_queued)
    recorder.close()
    return recorder.path, sent


@pytest.fixture
def replay(capsys):
    def run(data, slow_seconds=1):
        capsys.readouterr()
        with capture_logs():
            is_consistent = replay_record(io.BytesIO(data), slow_seconds)
        return is_consistent, capsys.readouterr().out

    return run


def assert_tells_the_incident(text):
    positions = [text.index(line) for line in INCIDENT_LINES]
    assert positions == sorted(positions)
    assert "secret" not in text
    assert "\x1b" not in text


def read_events(data):
    return list(RecordReader(io.BytesIO(data)).events())


def change_steps(monkeypatch, change):
    tick = Scheduler.tick

    def changed_tick(self, now):
        return [(to, change(message) if isinstance(message, Step) else message) for to, message in tick(self, now)]

    monkeypatch.setattr(Scheduler, "tick", changed_tick)


def test_the_same_decisions_follow_and_the_timeline_tells_the_incident(incident, replay):
    path, sent = incident
    assert path.stat().st_mode & 0o777 == 0o600
    payloads = [event.payload for event in read_events(path.read_bytes()) if event.kind == file_format.SENT]
    assert payloads == [encode(message) for message in sent]
    is_consistent, text = replay(path.read_bytes())
    assert is_consistent
    assert text.endswith(f"all {len(sent)} decisions are the same\n")
    assert_tells_the_incident(text)
    assert "slow" not in replay(path.read_bytes(), slow_seconds=1000)[1]


@pytest.mark.slow
@pytest.mark.parametrize("hash_seed", ["1", "2", "3"])
def test_another_process_decides_the_same(incident, hash_seed):
    path, sent = incident
    env = {**os.environ, "PYTHONHASHSEED": hash_seed}
    done = subprocess.run([*COMMAND, "replay", path], env=env, capture_output=True, text=True, check=True)
    assert done.stdout.endswith(f"all {len(sent)} decisions are the same\n")


@pytest.mark.parametrize("version", range(1, file_format.FORMAT_VERSION + 1))
def test_the_stored_record_of_every_format_is_opened(version, replay):
    is_consistent, text = replay(stored_record(version).read_bytes())
    assert is_consistent
    assert text.startswith("scheduler of fake (host head, pid 10), started 1970-01-01 00:00:00 UTC")
    assert_tells_the_incident(text)


def test_the_first_difference_is_shown_and_only_another_version_is_excused(incident, replay, monkeypatch):
    path, _ = incident
    change_steps(monkeypatch, lambda step: step.model_copy(update={"max_steps": 9}) if step.number >= 2 else step)
    is_consistent, text = replay(path.read_bytes())
    assert not is_consistent
    assert text.count("the first difference: in step to first, max_steps is 1 in the record and 9 in the replay") == 1
    assert_tells_the_incident(text)

    monkeypatch.setattr(file_format, "code_digest", lambda: "other")
    is_consistent, text = replay(path.read_bytes())
    assert is_consistent
    assert "another version of the scheduler" in text
    assert_tells_the_incident(text)


def test_a_difference_in_a_prompt_is_not_printed(incident, replay, monkeypatch):
    def shorten_prompts(step):
        sequences = [new.model_copy(update={"token_ids": new.token_ids[1:]}) for new in step.new_sequences]
        return step.model_copy(update={"new_sequences": sequences})

    change_steps(monkeypatch, shorten_prompts)
    _, text = replay(incident[0].read_bytes())
    assert "new_sequences[0].token_ids differs" in text
    assert f"{SECRET_TOKEN_ID}, " not in text


def test_a_scheduler_that_raises_is_a_difference(incident, replay, monkeypatch):
    change_steps(monkeypatch, lambda step: {}["secret"])
    is_consistent, text = replay(incident[0].read_bytes())
    assert not is_consistent
    assert "the replay raised KeyError" in text
    assert_tells_the_incident(text)


def test_a_cut_file_replays_up_to_the_cut(incident, replay):
    data = incident[0].read_bytes()
    events = read_events(data)
    assert read_events(data[:-7]) == events
    for length in range(len(data) // 4, len(data), len(data) // 9):
        start = read_events(data[:length])
        assert start
        assert start == events[: len(start)]
        is_consistent, text = replay(data[:length])
        assert is_consistent
        assert "the record is cut off" in text


def test_any_changed_byte_is_an_error(incident):
    data = incident[0].read_bytes()
    for position in range(0, len(data), 97):
        with pytest.raises(RecordError):
            read_events(data[:position] + bytes([data[position] ^ 0x10]) + data[position + 1 :])


def test_what_is_no_record_is_refused_with_the_cause(tmp_path, replay, monkeypatch):
    recorder = new_recorder(tmp_path)
    start = recorder.path.read_bytes()
    recorder.close()
    monkeypatch.setattr(reader, "MAX_BLOCK_BYTES", 10_000)
    block = file_format.pack_block
    cases = {
        "is no record": b"something else",
        "format version 99": file_format.MAGIC + b"\x63\0\0\0",
        "cut off within its header": start[:-1],
        "the limit is 10000": start + block(bytes(10_001)),
        "inflates to more than": start + block(zlib.compress(bytes(10_001)), is_deflated=True),
        "entries are invalid": start + block(b"\xdd\xff\xff\xff\xff"),
        "no known kind": start + block(msgpack.packb([[9, 1.0, "", b""]])),
        "a message is invalid": start + block(msgpack.packb([[0, 1.0, "", b"\x90"]])),
    }
    for cause, data in cases.items():
        with pytest.raises(RecordError, match=cause):
            replay(data)


def test_schedulers_share_a_folder_and_one_that_cannot_be_written_is_an_error(tmp_path):
    for _ in range(2):
        new_recorder(tmp_path).close()
    first, _ = tmp_path.iterdir()
    with pytest.raises(FatalError, match="--record: cannot write to the folder"):
        new_recorder(first / "records")


def test_a_record_stops_at_its_size_limit(tmp_path, monkeypatch, replay):
    monkeypatch.setattr(recorder_module, "WRITE_INTERVAL_SECONDS", 0.001)
    recorder = new_recorder(tmp_path, max_bytes=3000)
    with capture_logs() as logs:
        run_incident(recorder, after_message=lambda: recorder._stopped.wait(0.002))
        recorder._writer.join()
    assert any("--record-size" in line.get("cause", "") for line in logs)
    assert recorder.path.stat().st_size <= 3000
    is_consistent, text = replay(recorder.path.read_bytes())
    assert is_consistent
    assert "the record ends: it reached --record-size" in text


def test_a_stalled_disk_stops_the_record_and_not_the_scheduler(tmp_path, monkeypatch, incident, replay):
    monkeypatch.setattr(recorder_module, "MAX_QUEUED_BYTES", 10_000)
    monkeypatch.setattr(recorder_module, "CLOSE_TIMEOUT_SECONDS", 0)
    recorder = new_recorder(tmp_path)
    disk_answers = threading.Event()
    write = recorder._write
    recorder._write = lambda data: disk_answers.wait() and write(data)
    assert len(run_incident(recorder)) == len(incident[1])
    recorder.close()
    disk_answers.set()
    recorder._writer.join()
    is_consistent, text = replay(recorder.path.read_bytes())
    assert is_consistent
    assert "were waiting for the disk" in text


def test_a_full_disk_stops_the_record_and_not_the_scheduler(tmp_path, monkeypatch, incident):
    def fail(_data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(recorder_module, "WRITE_INTERVAL_SECONDS", 0.001)
    recorder = new_recorder(tmp_path)
    recorder._write = fail
    with capture_logs() as logs:
        recorder.on_tick(0.0)
        recorder._writer.join()
    assert [line["cause"] for line in logs] == ["it cannot be written: No space left on device"]
    assert len(run_incident(recorder)) == len(incident[1])
    assert not recorder._queue
