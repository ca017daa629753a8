"""A real `tokenbus serve` and the signals and logs of its processes."""

import signal

import psutil

from tests.servers import free_ports, is_alive, until


def test_a_server_with_a_full_log_disk_serves_and_restarts_a_child(processes, tiny_model):
    to_full_disk = ["sh", "-c", 'exec "$@" >/dev/full 2>&1', "sh"]
    server = processes.gateway("serve", tiny_model, "--device", "cpu", prefix=to_full_disk).ready()
    (detokenizer,) = server.pids("detokenizer")
    psutil.Process(detokenizer).kill()
    assert server.choice("a", max_tokens=1)["finish_reason"]
    server.process.terminate()
    assert server.process.wait(45) == 0


def test_every_process_outlives_sighup_and_none_outlives_a_killed_supervisor(processes, tiny_model):
    server = processes.gateway("serve", tiny_model, "--device", "cpu").ready()
    children = server.process.children()
    for process in (server.process, *children):
        process.send_signal(signal.SIGHUP)
    until(lambda: server.process.output().count("SIGHUP") == 1 + len(children) or server.process.poll() is not None)
    assert server.choice("a", max_tokens=1)["finish_reason"]
    assert server.process.children() == children

    children[0].suspend()  # A frozen child must end too.
    server.process.kill()
    until(lambda: not any(map(is_alive, children)))


def test_a_lone_service_outlives_sighup(processes):
    bus_port, _ = free_ports(2)
    service = processes.start("detokenizer", "--bus", f"tcp://127.0.0.1:{bus_port}")
    until(lambda: "waiting for the scheduler" in service.output())
    service.send_signal(signal.SIGHUP)
    until(lambda: "SIGHUP" in service.output() or service.poll() is not None)
    service.terminate()
    assert service.wait(45) == 0
