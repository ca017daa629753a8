"""KV blocks between real processes: a drain, phases with several ranks, and the disk through a server's changes."""

import os
import signal

import pytest

from tests.servers import free_ports, until
from tests.system.streams import NUM_STREAMS, texts
from tokenbus_common.bus.keys import generate_keys

FLAGS = ("--device", "cpu", "--threads", 1, "--json-output")
FETCHED = "tokenbus_kv_fetched_blocks_total"
PROMPT = [token_id % 250 for token_id in range(1500)]


def num_cached_tokens(server, prompt=PROMPT):
    return server.post(prompt, max_tokens=1).json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_drain_and_a_schedulers_restart_compute_next_to_nothing_again(processes, tiny_model):
    server = processes.gateway("serve", tiny_model, "--workers", 2, *FLAGS).ready()
    until(lambda: len(server.pids("worker")) == 2)
    expected = texts(server)

    def drain():
        until(lambda: server.status()["running"] == NUM_STREAMS and server.status()["blocks"]["used"] > 3 * NUM_STREAMS)
        workers = [member for member in server.status()["members"] if member["role"] == "worker"]
        os.kill(max(workers, key=lambda member: member["running"])["pid"], signal.SIGTERM)

    assert texts(server, drain, max_tokens=3000, cache_salt="new")[0].startswith(expected[0][:-10])
    assert server.metric(FETCHED) > 0
    assert server.metric("tokenbus_recomputed_tokens_total") < 32 * NUM_STREAMS

    num_cached_tokens(server)
    (scheduler,) = server.pids("scheduler")
    os.kill(scheduler, signal.SIGKILL)
    until(lambda: server.pids("scheduler") not in ([], [scheduler]) and len(server.pids("worker")) == 2)
    assert num_cached_tokens(server) == 1488


@pytest.mark.slow
def test_groups_of_two_ranks_hand_over_under_the_bus_key_and_keep_their_disks(processes, tiny_model, tmp_path):
    generate_keys(tmp_path)
    bus = ("--bus", f"tcp://127.0.0.1:{free_ports(2)[0]}", "--bus-key", tmp_path / "bus.key")
    flags = (*FLAGS, *bus, "--tensor-parallel", 2, "--prefill-workers", 1, "--disk-cache", tmp_path / "disk")

    def start():
        server = processes.gateway("serve", tiny_model, *flags, "--disk-cache-size", 0.02).ready()
        until(lambda: len(server.pids("worker")) == 4, 240)
        return server

    def reply(server, **fields):
        return server.choice(PROMPT, max_tokens=50, ignore_eos=True, seed=1, logprobs=0, **fields)

    server = start()
    phases = sorted(member["phase"] for member in server.status()["members"] if member["role"] == "worker")
    assert phases == ["decode", "decode", "prefill", "prefill"]
    expected = reply(server)
    assert server.metric(FETCHED) == 93
    server.process.terminate()
    assert server.process.wait(60) == 0
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.kv")) < 0.02 * 2**30

    server = start()
    assert reply(server) == expected
    assert server.metric(FETCHED) + server.metric("tokenbus_kv_disk_blocks_total") >= 93
    assert server.metric("tokenbus_kv_missed_blocks_total") == 0

    assert processes.start("reset-cache", *bus).wait(60) == 0
    until(lambda: all(file.stat().st_size < 4096 for file in tmp_path.rglob("*.kv")))
    assert num_cached_tokens(server) == 0


@pytest.mark.slow
def test_a_models_new_workers_take_the_old_ones_disk_over(processes, tiny_model, tmp_path):
    file = tmp_path / "fleet.toml"
    file.write_text(f'[models.chat]\nmodel = "{tiny_model}"\ndisk-cache = "disk"\n')
    server = processes.gateway("serve", "--config", file, *FLAGS).ready()
    assert num_cached_tokens(server) == 0
    (old_worker,) = server.pids("worker")
    file.write_text(f"{file.read_text()}max-batch-size = 3\n")
    until(lambda: server.process.output().count('"disk cache"') == 2 and server.healthy(), 240)
    assert old_worker not in server.pids("worker")
    num_cached_tokens(server, prompt=[1])  # The worker has reported its disk before it answers this.
    assert num_cached_tokens(server) == 1488
    assert len(list(tmp_path.rglob("*.kv"))) == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--disk-cache-size", 1], "--disk-cache-size needs --disk-cache"),
        (["--prefill-workers", 1, "--phase", "decode"], "cannot be used with --phase"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(processes, tiny_model, flags, cause):
    assert cause in processes.failure("serve", tiny_model, *flags)
