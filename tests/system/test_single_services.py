"""Services that are started one by one, as on several hosts."""

import subprocess
import sys

import pytest

from tests.models import save_tiny_model
from tests.servers import free_ports, until
from tests.system.streams import FIELDS, texts
from tokenbus import Client, UnavailableError
from tokenbus_common.bus.keys import generate_keys


@pytest.mark.slow
def test_members_start_in_any_order_and_are_replaced_under_way(processes, tiny_model, tmp_path):
    generate_keys(tmp_path)
    bus = ["--bus", f"tcp://localhost:{free_ports(2)[0]}", "--bus-key", tmp_path / "bus.key"]
    first, second = (processes.gateway("gateway", *bus, "--sdk-key", tmp_path / "sdk.key") for _ in range(2))
    commands = [["worker", "--device", "cpu", "--threads", 1], ["tokenizer"], ["detokenizer"]]
    old = [processes.start(*command, *bus) for command in commands]
    processes.start("scheduler", tiny_model, *bus)
    expected = texts(first.ready())
    for command in commands:
        processes.start(*command, *bus)
    until(lambda: len(first.status()["members"]) == 9)

    assert texts(second.ready(), lambda: [process.terminate() for process in old]) == expected
    assert [process.wait(60) for process in old] == [0, 0, 0]
    assert second.metric("tokenbus_recoveries_total") > 0
    num_tokens_before = second.metric("tokenbus_generation_tokens_total")

    with Client([first.sdk, second.sdk], server_key=(tmp_path / "sdk.pub").read_text()) as client:
        stream = client.stream("Hello", seed=0, **FIELDS)
        start = next(stream).text
        first.process.kill()
        assert start + "".join(piece.text for piece in stream) == expected[0]
    assert 0 < second.metric("tokenbus_generation_tokens_total") - num_tokens_before < FIELDS["max_tokens"]
    with Client(second.sdk, connect_timeout=0) as client, pytest.raises(UnavailableError, match="server_key"):
        client.generate("Hello")

    fine_tune = save_tiny_model(tmp_path / "other", seed=1)
    assert "weights differ" in processes.failure("worker", "--device", "cpu", "--model", fine_tune, *bus)


@pytest.mark.slow
def test_a_device_plug_in_serves_a_request(processes, tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--target"]
    subprocess.run([*install, tmp_path / "site", "tests/system/plug_in"], check=True)
    (tmp_path / "config.json").write_text(CONFIG)  # and nothing else: random weights need no other file
    server = processes.gateway("serve", tmp_path, "--load-format", "random", env={"PYTHONPATH": str(tmp_path / "site")})
    choice = server.ready().choice("Hello", max_tokens=2, logit_bias={300: 100}, return_token_ids=True)
    assert choice["text"] == "<300><300>"
    assert choice["token_ids"] == [300, 300]
    assert server.status()["blocks"]["total"] == 63  # as many as fit in the plug-in's free memory


CONFIG = """{"model_type": "qwen3", "vocab_size": 400, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16,
"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 64}"""
