import stat
import subprocess
from functools import partial

import httpx
import pytest

from tests.servers import COMMAND
from tokenbus_cli.commands import operator
from tokenbus_cli.commands.status import show_status
from tokenbus_cli.main import app
from tokenbus_common.errors import FatalError


def run_command(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options)


def test_keygen_writes_private_keys_once(tmp_path):
    def read_keys():
        return {file.name: file.read_text() for file in tmp_path.iterdir()}

    run_command("keygen", tmp_path)
    keys = read_keys()
    assert sorted(keys) == ["bus.key", "sdk.key", "sdk.pub"]
    assert stat.S_IMODE((tmp_path / "bus.key").stat().st_mode) == 0o600
    run_command("keygen", tmp_path)
    assert read_keys() == keys


def test_status_lists_every_process(real_server):
    result = run_command("status", "--url", real_server.url)
    assert result.returncode == 0
    for member in real_server.status()["members"]:
        assert str(member["pid"]) in result.stdout


def test_status_ends_with_a_message_if_a_proxy_answers_for_the_health_check(monkeypatch):
    def answer(request):
        if request.url.path == "/health":
            return httpx.Response(502, text="<h1>Bad Gateway</h1>")
        blocks = {"used": 0, "cached": 0, "total": 0}
        return httpx.Response(200, json={"members": [], "running": 0, "waiting": 0, "blocks": blocks})

    monkeypatch.setattr(httpx, "Client", partial(httpx.Client, transport=httpx.MockTransport(answer)))
    with pytest.raises(FatalError, match="cannot get the status"):
        show_status("http://127.0.0.1:8000", api_key=None)


def test_chat_keeps_the_conversation(real_server):
    lines = "My name is Ada.\nWhat is my name?\n"
    result = run_command("chat", "--address", real_server.sdk, "--temperature", 0, "--max-tokens", 12, input=lines)
    assert "Ada" in result.stdout.splitlines()[-1]


def test_chat_names_the_model_of_its_flag_and_not_of_the_environment(monkeypatch):
    models = []
    monkeypatch.setenv("TOKENBUS_MODEL", "what/serve-loads")
    monkeypatch.setattr(operator, "run_chat", lambda _client, _system, fields: models.append(fields["model"]))
    app(["chat"])
    app(["chat", "--model", "poet"])
    assert models == [None, "poet"]


def test_reset_cache_empties_the_prefix_cache(real_server, real_bus, capsys):
    def num_cached_tokens():
        usage = real_server.post([5] * 40, max_tokens=1).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    num_cached_tokens()  # fills the cache
    assert num_cached_tokens() == 32
    app(["reset-cache", "--bus", real_bus])
    assert "has forgotten" in capsys.readouterr().out
    assert num_cached_tokens() == 0
