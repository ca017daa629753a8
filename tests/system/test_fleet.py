"""Real servers that follow their config file under open streams."""

import signal

import psutil
import pytest

from tests.models import save_tiny_model
from tests.servers import until
from tests.system.streams import texts
from tokenbus_common.bus.keys import generate_keys

COMMON = 'device = "cpu"\nthreads = 1\nmulti-step-time = 0\n'
INNER_ROLES = ("scheduler", "tokenizer", "worker", "detokenizer")


@pytest.fixture
def write(tmp_path):
    def write(text):
        file = tmp_path / "tokenbus.toml"
        file.with_suffix(".new").write_text(COMMON + text)
        file.with_suffix(".new").replace(file)
        return file

    return write


def table(name, model, settings=""):
    return f'[models.{name}]\nmodel = "{model}"\n{settings}\n'


def texts_through(server, edit, is_in_force):
    """Streams run back to back from before the edit until it is in force. Returns every round's texts."""
    rounds = [texts(server, edit)]
    until(lambda: rounds.append(texts(server)) or is_in_force(), 120)
    return rounds


def has_only_new_worker(server, old_pids):
    return len(pids := server.pids("worker")) == 1 and pids != old_pids


def test_a_wrong_model_harms_no_other_and_is_served_once_it_is_mended(processes, tiny_model, write):
    server = processes.gateway("serve", "--config", write(table("a", tiny_model) + table("b", "./absent"))).ready()
    (problem,) = server.status()["problems"]
    assert "absent" in problem
    assert [server.post("x", model=name, max_tokens=1).status_code for name in "abc"] == [200, 503, 404]
    assert [server.http.get("/health", params={"model": name}).status_code for name in "abc"] == [200, 503, 404]

    write("[")  # A gateway that starts again must not need the file.
    until(lambda: len(server.status()["problems"]) == 2)
    gateway = psutil.Process(server.pids("gateway")[0])
    gateway.kill()
    until(lambda: not gateway.is_running())
    assert server.ready().post("x", model="a", max_tokens=1).is_success

    write(table("b", tiny_model))
    until(lambda: [model["name"] for model in server.status()["models"]] == ["b"])
    assert server.post("x", max_tokens=1).json()["model"] == "b"
    assert server.status()["problems"] == []


@pytest.mark.slow
def test_streams_finish_on_the_old_weights_and_new_ones_get_the_new(processes, tiny_model, tmp_path, write):
    other = save_tiny_model(tmp_path / "other", num_hidden_layers=1)
    server = processes.gateway("serve", "--config", write(table("a", tiny_model))).ready()
    old_texts = texts(server)
    old_pids = server.pids("worker")
    rounds = texts_through(server, lambda: write(table("a", other)), lambda: has_only_new_worker(server, old_pids))
    new_texts = texts(server)
    assert rounds[0] == old_texts != new_texts
    for text_round in rounds:
        assert all(text in pair for text, *pair in zip(text_round, old_texts, new_texts, strict=True))


@pytest.mark.slow
def test_workers_that_fit_nowhere_leave_the_old_ones_serving(processes, tiny_model, write):
    server = processes.gateway("serve", "--config", write(table("a", tiny_model))).ready()
    expected = texts(server)
    too_large = table("a", tiny_model, "kv-cache-tokens = 1_000_000_000_000")
    rounds = texts_through(server, lambda: write(too_large), lambda: server.status()["problems"])
    assert "in place of the old" in server.process.output()
    assert "does not fit" in server.status()["problems"][0]
    assert [*rounds, texts(server)] == [expected] * (len(rounds) + 1)

    write(table("a", tiny_model))
    server.process.send_signal(signal.SIGHUP)
    until(lambda: not server.status()["problems"])


@pytest.mark.slow
@pytest.mark.parametrize("bus", ["tcp://127.0.0.1", "tcp://127.0.0.1:9876"], ids=["beside", "in place"])
def test_single_services_follow_a_new_bus_key(processes, tiny_model, tmp_path, write, bus):
    generate_keys(tmp_path)
    generate_keys(tmp_path / "next")
    file = write(table("a", tiny_model, f'bus = "{bus}"\nbus-key = "bus.key"'))
    inner = [processes.start(role, "--config", file) for role in INNER_ROLES]
    server = processes.gateway("gateway", "--config", file).ready()
    expected = texts(server)
    old_pids = server.pids("worker")

    def change_key():
        (tmp_path / "next/bus.key").replace(tmp_path / "bus.key")

    rounds = texts_through(server, change_key, lambda: has_only_new_worker(server, old_pids))
    assert rounds == [expected] * len(rounds)
    until(lambda: all(len(process.children()) == 1 for process in inner))
