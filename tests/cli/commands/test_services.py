import json
import shutil
import socket

import pytest

from tests.servers import free_ports, until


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
        message = processes.failure("serve", tiny_model, "--port", port, "--zmq-port", zmq_port)
    assert f"{zmq_port} (--zmq-port)" in message


@pytest.mark.parametrize("file_name", ["config.json", "tokenizer.json"])
def test_a_broken_file_is_named(processes, tiny_model, tmp_path, file_name):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / file_name).write_text("{")
    port, zmq_port = free_ports(2)
    assert file_name in processes.failure("serve", model, "--port", port, "--zmq-port", zmq_port)


def test_an_unknown_model_is_named(processes):
    assert "nobody/nothing" in processes.failure("serve", "nobody/nothing", env={"HF_HUB_OFFLINE": "1"})


def test_the_variables_of_a_kubernetes_service_are_not_read_as_ports(processes):
    variables = {"TOKENBUS_PORT": "tcp://10.0.0.1:8000", "TOKENBUS_ZMQ_PORT": "tcp://10.0.0.1:5555"}
    assert "--bus is needed" in processes.failure("gateway", env=variables)


def test_variables_from_an_env_file_that_windows_saved(processes):
    bus_port, _ = free_ports(2)
    variables = {"\ufeffTOKENBUS_API_KEY": "key\r", "TOKENBUS_BUS": f"tcp://127.0.0.1:{bus_port}\r"}
    gateway = processes.gateway("gateway", env={**variables, "TOKENBUS_SDK_KEY": "\r", "TOKENBUS_LOG_LEVEL": "info \r"})
    until(lambda: "waiting for the scheduler" in gateway.process.output())
    assert gateway.http.get("/status").status_code == 401
    assert gateway.http.get("/status", headers={"Authorization": "Bearer key"}).status_code == 200


def test_a_gateway_with_no_scheduler_answers_that_it_is_waiting(processes):
    bus_port, _ = free_ports(2)
    variables = {"TOKENBUS_BUS": f"tcp://127.0.0.1:{bus_port}"}
    gateway = processes.gateway("gateway", "--recovery-timeout", 0.2, env=variables)
    until(lambda: "waiting for the scheduler" in gateway.process.output())
    assert gateway.pids("gateway") == [gateway.process.pid]
    assert len(gateway.status()["members"]) == 1
    assert not gateway.healthy()
    response = gateway.post("a")
    assert response.status_code == 503
    assert "for a scheduler" in response.text


def test_worker_flags_with_no_workers_are_warned_of(processes, tiny_model):
    bus_port, _ = free_ports(2)
    flags = ["--workers", 0, "--bus", f"tcp://127.0.0.1:{bus_port}", "--dtype", "auto", "--tensor-parallel", 2]
    variables = {"TOKENBUS_QUANTIZE": "int8", "TOKENBUS_WEIGHT_CACHE_DIR": ""}
    server = processes.gateway("serve", tiny_model, *flags, "--json-output", env=variables)
    until(lambda: "opening the bus" in server.process.output())
    (warning,) = [line for line in server.process.output().splitlines() if "--workers 0" in line]
    assert json.loads(warning)["flags"] == "--dtype --quantize --tensor-parallel"


def test_a_server_that_hangs_in_loading_ends_with_the_cause(processes, tiny_model, tmp_path):
    (tmp_path / "torch.py").write_text("import time; time.sleep(3600)")
    port, zmq_port = free_ports(2)
    flags = ["--port", port, "--zmq-port", zmq_port, "--load-timeout", 1]
    assert "--load-timeout" in processes.failure("serve", tiny_model, *flags, env={"PYTHONPATH": str(tmp_path)})
