"""Two hosts, as network namespaces, with an encrypted bus between them and a cable to pull."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.servers import until
from tokenbus_common.bus.keys import generate_keys

BUS = "tcp://10.213.0.1:5600"
CLIENT = """
import sys, tokenbus
with tokenbus.Client() as client:
    stream = client.stream("Hello", seed=1, max_tokens=4000, ignore_eos=True)
    tokens = next(stream).token_ids
    print("begun", flush=True)
    print(tokens + [token for piece in stream for token in piece.token_ids])
"""
LONG_PROMPT_CLIENT = """
import httpx
with httpx.Client(base_url="http://127.0.0.1:8000", trust_env=False, timeout=60) as http:
    http.post("/v1/completions", json={"prompt": [7] * 200, "max_tokens": 5, "ignore_eos": True}).raise_for_status()
    print(http.get("/metrics").text)
"""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)


@pytest.fixture
def hosts():
    """For each host, the prefix that runs a command there."""
    if not shutil.which("ip"):
        pytest.skip("needs the ip command of iproute2")
    names = [f"tokenbus-{os.getpid()}-{side}" for side in ("head", "far")]
    try:
        try:
            for name in names:
                ip(f"netns add {name}")
            ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"may not make network namespaces: {error.stderr.strip()}")
        for number, name in enumerate(names, 1):
            for command in (f"address add 10.213.0.{number}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-netns {name} {command}")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.mark.slow
def test_a_stream_outlives_a_pulled_cable_and_a_stranger_is_kept_out(hosts, processes, tiny_model, tmp_path):
    head, far = hosts
    ours = tmp_path / "ours"
    theirs = tmp_path / "theirs"
    for folder in (ours, theirs):
        generate_keys(folder)
    bus = ["--bus", BUS, "--bus-key", ours / "bus.key"]
    server = processes.start("serve", tiny_model, "--workers", 0, "--member-timeout", 2, *bus, prefix=head)
    worker = processes.start("worker", "--device", "cpu", "--threads", 1, *bus, prefix=far)

    def reply(fault=lambda: None):
        with subprocess.Popen([*head, sys.executable, "-c", CLIENT], stdout=subprocess.PIPE, text=True) as client:
            assert client.stdout.readline() == "begun\n"
            fault()
            return client.stdout.read()

    def pull_the_cable():
        ip(f"-netns {far[-1]} link set cable down")
        until(lambda: "worker left" in server.output() and "left the bus" in worker.output())
        ip(f"-netns {far[-1]} link set cable up")

    until(lambda: "worker joined" in server.output(), 240)
    expected = reply()
    assert expected.count(",") == 3999
    assert reply(pull_the_cable) == expected
    assert worker.output().count("loaded") == 1
    assert server.output().count("worker joined") == 2
    for key in (["--bus-key", theirs / "bus.key"], ["--insecure-bus"]):
        stranger = processes.start("detokenizer", "--bus", BUS, *key, prefix=far)
        until(lambda stranger=stranger: "the handshake was refused" in stranger.output())
    assert server.output().count("detokenizer joined") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("head_phase", "far_phase"), [("prefill", "decode"), ("decode", "prefill")])
def test_blocks_cross_between_hosts_with_no_address_given(
    hosts, processes, tiny_model, tmp_path, head_phase, far_phase
):
    head, far = hosts
    generate_keys(tmp_path)
    flags = ["--device", "cpu", "--threads", 1, "--bus-key", tmp_path / "bus.key"]
    server = processes.start(
        "serve", tiny_model, "--bus", "tcp://0.0.0.0:5600", "--phase", head_phase, *flags, prefix=head
    )
    processes.start("worker", "--bus", BUS, "--phase", far_phase, *flags, prefix=far)
    until(lambda: server.output().count("worker joined") == 2, 240)
    metrics = subprocess.run([*head, sys.executable, "-c", LONG_PROMPT_CLIENT], capture_output=True, text=True).stdout
    assert "tokenbus_kv_fetched_blocks_total 12.0" in metrics
