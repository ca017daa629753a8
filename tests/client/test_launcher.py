"""`tokenbus.launch`, with real servers."""

import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

import tokenbus
from tests.servers import is_alive, until

SMALL = {"device": "cpu", "threads": 1, "kv_cache_tokens": 4096}


def process_tree(pid):
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def test_a_launched_server_is_private_takes_flags_and_leaves_no_process(tiny_model, monkeypatch):
    monkeypatch.setenv("TOKENBUS_API_KEY", "the key of another server")
    flags = {"served_model_name": "mine", "allow_priority": True, "trust_remote_code": False, "quantize": None}
    with tokenbus.launch(tiny_model, **SMALL, **flags) as client:
        assert len(client.generate("a", max_tokens=3, ignore_eos=True, priority=1).token_ids) == 3
        with httpx.Client(base_url=client.url, trust_env=False) as http:
            assert http.get("/v1/models").status_code == 401
            models = http.get("/v1/models", headers={"Authorization": f"Bearer {client.api_key}"}).json()
        assert models["data"][0]["id"] == "mine"
        assert client.api_key != "the key of another server"
        family = process_tree(client.pid)
        unread_stream = client.stream("a", max_tokens=4000, ignore_eos=True)
        next(unread_stream)
    assert len(family) >= 6
    assert not any(map(is_alive, family))


def test_the_server_ends_with_a_killed_program_whose_fork_lives_on(tiny_model):
    script = f"""
import os, sys, tokenbus
client = tokenbus.launch({str(tiny_model)!r}, **{SMALL})
if os.fork():
    print(client.pid, flush=True)
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        family = process_tree(int(program.stdout.readline()))
        program.kill()
        until(lambda: not any(map(is_alive, family)))


@pytest.mark.parametrize(("flags", "cause"), [({"wokers": 2}, "--wokers"), ({"max_total_tokens": 5000}, "is 4096")])
def test_a_server_that_cannot_start_raises_with_the_cause(tiny_model, flags, cause):
    with pytest.raises(tokenbus.LaunchError, match=cause):
        tokenbus.launch(tiny_model, **flags)


def test_the_server_inherits_no_port_or_config_file_of_another_server(tmp_path, monkeypatch):
    (tmp_path / "stand_in.py").write_text("import os\nprint([name for name in os.environ if 'TOKENBUS_' in name])\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(tokenbus.launcher, "SERVER_PACKAGE", "stand_in")
    for name in ("PORT", "ZMQ_PORT", "METRICS_PORT", "CONFIG", "THREADS"):
        monkeypatch.setenv(f"TOKENBUS_{name}", "9000")
    with pytest.raises(tokenbus.LaunchError, match="TOKENBUS_THREADS") as raised:
        tokenbus.launch("any")
    assert "PORT" not in str(raised.value)
    assert "CONFIG" not in str(raised.value)


def test_the_client_alone_imports_and_says_that_launch_needs_the_server():
    script = f"""
import sys
sys.path.insert(0, {str(Path(tokenbus.__file__).parent.parent)!r})
sys.modules.update(dict.fromkeys(["tokenbus_cli", "tokenbus_common", "pydantic", "psutil", "numpy"]))
import tokenbus
tokenbus.launch("any")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert "LaunchError: launch needs the server" in result.stderr
