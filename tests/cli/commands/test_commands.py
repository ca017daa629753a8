import shutil
import socket
import stat
import subprocess

import pytest

from tests.servers import COMMAND, free_ports, until


def run(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--port 99999", "--port 99999"),
        ("--workers many", "--workers"),
        ("--prot 1", "--prot"),
        ("--max-total-tokens 5000", "context length is 4096"),
        ("--bus tcp://0.0.0.0:5600", "--bus-key"),
        ("--disable-custom-kernels --backend cpu", "contradicts"),
        ("--device abacus", "--device must be"),
    ],
)
def test_a_bad_flag_ends_the_command_with_one_message(processes, tiny_model, flags, cause):
    port, zmq_port = free_ports(2)
    ports = {"TOKENBUS_PORT": str(port), "TOKENBUS_ZMQ_PORT": str(zmq_port)}
    assert cause in processes.failure("serve", tiny_model, *flags.split(), env=ports)


def test_a_port_in_use_is_named(processes, tiny_model):
    port, zmq_port = free_ports(2)
    with socket.create_server(("127.0.0.1", zmq_port)):
        assert f"{zmq_port} (--zmq-port)" in processes.failure(
            "serve", tiny_model, "--port", port, "--zmq-port", zmq_port
        )


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_broken_file_is_named(processes, tiny_model, tmp_path, name):
    (shutil.copytree(tiny_model, tmp_path / "model") / name).write_text("{")
    port, zmq_port = free_ports(2)
    assert name in processes.failure("serve", tmp_path / "model", "--port", port, "--zmq-port", zmq_port)


def test_an_unknown_model_is_named(processes):
    assert "nobody/nothing" in processes.failure("serve", "nobody/nothing", env={"HF_HUB_OFFLINE": "1"})


def test_a_kubernetes_service_variable_is_no_port_and_a_lone_gateway_answers(processes):
    bus, _ = free_ports(2)
    variables = {"TOKENBUS_PORT": "tcp://10.0.0.1:8000", "TOKENBUS_ZMQ_PORT": "tcp://10.0.0.1:5555"}
    assert "--bus is needed" in processes.failure("gateway", env=variables)
    gateway = processes.gateway("gateway", "--recovery-timeout", 0.2, env={"TOKENBUS_BUS": f"tcp://127.0.0.1:{bus}"})
    until(lambda: "waiting for the scheduler" in gateway.process.output())
    assert (gateway.pids("gateway"), len(gateway.status()["members"]), gateway.healthy()) == (
        [gateway.process.pid],
        1,
        False,
    )
    refusal = gateway.post("a")
    assert (refusal.status_code, "for a scheduler" in refusal.text) == (503, True)


def test_keygen_writes_private_keys_once(tmp_path):
    run("keygen", tmp_path)
    first = {file.name: file.read_text() for file in tmp_path.iterdir()}
    run("keygen", tmp_path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == first
    assert (sorted(first), stat.S_IMODE((tmp_path / "bus.key").stat().st_mode)) == (
        ["bus.key", "sdk.key", "sdk.pub"],
        0o600,
    )


def test_status_lists_every_process(real_server):
    done = run("status", "--url", real_server.url)
    assert done.returncode == 0
    assert all(str(member["pid"]) in done.stdout for member in real_server.status()["members"])


def test_chat_keeps_the_conversation(real_server):
    lines = "My name is Ada.\nWhat is my name?\n"
    done = run("chat", "--address", real_server.sdk, "--temperature", 0, "--max-tokens", 12, input=lines)
    assert "Ada" in done.stdout.splitlines()[-1]
