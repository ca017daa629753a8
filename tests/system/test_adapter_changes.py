"""Real servers whose adapters are added, replaced and removed under open streams."""

import shutil
import signal

import psutil
import pytest
import torch

from tests.models import save_adapter
from tests.servers import until
from tests.system.streams import texts

TOKEN_IDS = list(range(5, 25))


def write_config(folder, model, tensor_parallel=1, **adapters):
    lines = ['device = "cpu"', "threads = 1", "multi-step-time = 0", "[models.base]", f'model = "{model}"']
    lines += ["max-loras = 1", f"tensor-parallel = {tensor_parallel}", "[models.base.adapters]"]
    lines += [f'{name} = "{folder / source}"' for name, source in adapters.items()]
    (folder / "new").write_text("\n".join(lines))
    return (folder / "new").replace(folder / "tokenbus.toml")


def matches_peft(server, name, peft_model):
    response = server.post(TOKEN_IDS, model=name, max_tokens=0, echo=True, logprobs=0)
    if not response.is_success:
        return False
    logprobs = peft_model(torch.tensor([TOKEN_IDS])).logits[0].log_softmax(1)
    expected = logprobs[range(len(TOKEN_IDS) - 1), TOKEN_IDS[1:]]
    actual = torch.tensor(response.json()["choices"][0]["logprobs"]["token_logprobs"][1:])
    return (actual - expected).abs().mean() < 0.02


def status_of(server, name):
    return server.post("x", model=name, max_tokens=1).status_code


def listed_adapters(server):
    return server.status()["models"][0]["adapters"]


def with_worker_paused(server, action):
    """The streams stay open for as long as the action takes."""

    def run():
        worker = psutil.Process(server.pids("worker")[0])
        worker.send_signal(signal.SIGSTOP)
        try:
            action()
        finally:
            if worker.is_running():
                worker.send_signal(signal.SIGCONT)

    return run


@pytest.mark.slow
def test_open_streams_finish_on_an_adapter_that_is_replaced_or_removed(processes, tiny_model, tmp_path):
    old = save_adapter(tmp_path / "old", tiny_model, target_modules="all-linear")
    new = save_adapter(tmp_path / "later", tiny_model, seed=1, r=2, target_modules="all-linear")
    config = write_config(tmp_path, tiny_model, poet="old")
    server = processes.gateway("serve", "--config", config, "--member-timeout", 60).ready()
    worker_pids = server.pids("worker")
    assert matches_peft(server, "poet", old)
    old_texts = texts(server, model="poet")

    def replace_and_lose_the_detokenizer():
        write_config(tmp_path, tiny_model, poet="later", marker="later")
        until(lambda: "marker" in listed_adapters(server))
        shutil.rmtree(tmp_path / "old")
        psutil.Process(server.pids("detokenizer")[0]).kill()

    assert texts(server, with_worker_paused(server, replace_and_lose_the_detokenizer), model="poet") == old_texts
    assert server.metric("tokenbus_recoveries_total") == len(old_texts)
    assert matches_peft(server, "poet", new)
    new_texts = texts(server, model="poet")
    assert new_texts != old_texts
    assert server.pids("worker") == worker_pids

    def remove_and_lose_the_worker():
        write_config(tmp_path, tiny_model)
        until(lambda: not listed_adapters(server))
        assert status_of(server, "poet") == 404
        psutil.Process(worker_pids[0]).kill()

    assert texts(server, with_worker_paused(server, remove_and_lose_the_worker), model="poet") == new_texts
    assert server.pids("worker") != worker_pids


@pytest.mark.slow
def test_two_ranks_share_one_slot_among_adapters_and_outlive_bad_ones(processes, tiny_model, tmp_path):
    tuned = {
        name: save_adapter(tmp_path / name, tiny_model, seed=seed, target_modules="all-linear")
        for seed, name in enumerate(["first", "second"])
    }
    save_adapter(tmp_path / "wide", tiny_model, r=17)
    save_adapter(tmp_path / "dora", tiny_model, use_dora=True)
    server = processes.gateway("serve", "--config", write_config(tmp_path, tiny_model, tensor_parallel=2)).ready()
    worker_pids = server.pids("worker")

    write_config(tmp_path, tiny_model, tensor_parallel=2, wide="wide")
    until(lambda: "--max-lora-rank is 16" in str(server.status()["problems"]))
    write_config(tmp_path, tiny_model, tensor_parallel=2, **{name: name for name in (*tuned, "dora")})
    until(lambda: listed_adapters(server))
    refusal = server.post("x", model="dora", max_tokens=1)
    assert refusal.status_code == 503
    assert "the adapter dora cannot be served" in refusal.text
    for name in ("first", "second", "first"):
        assert matches_peft(server, name, tuned[name])
    assert not matches_peft(server, "first", tuned["second"])
    assert server.pids("worker") == worker_pids

    scheduler = psutil.Process(server.pids("scheduler")[0])
    scheduler.kill()
    until(lambda: not scheduler.is_running())
    assert matches_peft(server, "second", tuned["second"])
    assert sorted(server.pids("worker")) == sorted(worker_pids)
