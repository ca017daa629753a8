import fcntl
import json
import os
import subprocess
import sys

import pytest

from tests.servers import until

PRELUDE = """
import logging, resource, sys
from tokenbus_common.logs import configure_logging, flush_logs, log
from tokenbus_common.settings import ProcessSettings
configure_logging("test", ProcessSettings(json_output=True))
"""
TIMEOUT = 45


def command(script):
    return [sys.executable, "-c", PRELUDE + script]


def test_the_last_lines_are_written_at_exit():
    script = "for number in range(2000): log.info('line', number=number)"
    stderr = subprocess.run(command(script), stderr=subprocess.PIPE, check=True, timeout=TIMEOUT).stderr
    assert [json.loads(line)["number"] for line in stderr.splitlines()] == list(range(2000))


@pytest.mark.parametrize("fault", ["full disk", "closed pipe", "unread pipe", "no descriptor"])
def test_a_log_that_cannot_be_written_neither_raises_nor_blocks(fault):
    script = """
for _ in range(200):
    log.info("x" * 1000)
    logging.warning("from a library")
print("survived")
"""
    redirection = {"full disk": "2>/dev/full", "no descriptor": "2>&-"}.get(fault, "")
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as reader, open(write_end, "wb") as writer:
        if fault == "closed pipe":
            reader.close()
        shell = ["sh", "-c", f'exec "$@" {redirection}', "sh", *command(script)]
        result = subprocess.run(shell, stdout=subprocess.PIPE, stderr=writer, timeout=TIMEOUT)
    assert result.returncode == 0
    assert result.stdout == b"survived\n"


@pytest.mark.parametrize("pipe_flags", [0, os.O_NONBLOCK], ids=["blocking", "non-blocking"])
def test_the_buffer_is_bounded_and_every_dropped_line_is_counted(tmp_path, pipe_flags):
    logged = tmp_path / "logged"
    script = f"""
for _ in range(2000):
    log.info("line", padding="x" * 10_000)
open({str(logged)!r}, "w").close()
sys.stdin.read()
"""
    read_end, write_end = os.pipe()
    fcntl.fcntl(write_end, fcntl.F_SETFL, pipe_flags)
    process = subprocess.Popen(command(script), stdin=subprocess.PIPE, stderr=write_end)
    os.close(write_end)
    with process, open(read_end, "rb") as reader:
        until(logged.exists)
        process.stdin.close()
        entries = [json.loads(line) for line in reader]
    num_written = sum(entry["event"] == "line" for entry in entries)
    num_dropped = sum(entry.get("lines", 0) for entry in entries)
    assert num_written + num_dropped == 2000
    assert 0 < num_written < 500


def test_the_loss_is_reported_once_the_disk_has_room_again(tmp_path):
    script = """
_, unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (10, unlimited))
for _ in range(7):
    log.info("lost")
flush_logs()
resource.setrlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
log.info("written")
"""
    with (tmp_path / "log").open("wb") as file:
        subprocess.run(command(script), stderr=file, check=True, timeout=TIMEOUT)
    torn, written, notice = (tmp_path / "log").read_text().splitlines()
    assert len(torn) == 10
    assert json.loads(written)["event"] == "written"
    assert json.loads(notice)["lines"] == 7
