"""The chart's pods as processes, through the life of one Helm release. The tests run in order, on the same release."""

import json
from contextlib import contextmanager

import httpx
import psutil
import pytest

from tests.deploy.api_server import OPTIONS, render_example
from tests.deploy.node import Node
from tests.deploy.queries import unexposed_names
from tests.models import save_tiny_model
from tests.servers import Processes, until
from tokenbus_common.bus.keys import generate_keys

NAMESPACE = "fleet"
KEY = "key-of-search"
REQUEST = {"prompt": "Once", "temperature": 0, "max_tokens": 3000, "ignore_eos": True}
BLUE = {"name": "blue", "lightImage": "light:1", "workerImage": "worker:1"}
GREEN = {"name": "green", "lightImage": "light:2", "workerImage": "worker:2"}


class Release:
    def __init__(self, api_server, node):
        self.node = node
        self.values = {
            # A test holds a stream open by stopping its worker, which must not count as lost meanwhile.
            "settings": {"member-timeout": 600, "step-timeout": 600, "threads": 1, "device": "cpu"},
            "models": {name: {"settings": {"model": f"/models/{name}"}} for name in ("chat", "other")},
            "tenants": {"search": {"weight": 2}},
            "claims": {"models": "models"},
            "sets": [BLUE],
            "drain": {"endpointSeconds": 1},
        }
        self.http = httpx.Client(headers={"Authorization": f"Bearer {KEY}"}, timeout=300, trust_env=False)
        self._api_server = api_server

    @property
    def gateway(self):
        return self.node.pods["tokenbus-gateway"]

    def url(self, path):
        return self.gateway.url("http") + path

    def upgrade(self, **values):
        """The pods that stay have yet to get the new files."""
        self.values |= values
        self._api_server.install(NAMESPACE, self.values)
        self.node.sync()

    def text(self, model):
        response = self.http.post(self.url("/v1/completions"), json={**REQUEST, "model": model})
        return response.raise_for_status().json()["choices"][0]["text"]

    def models(self):
        return {model["name"]: model for model in self.http.get(self.url("/status")).json()["models"]}

    def pids(self, model, role):
        return {member["pid"] for member in self.models()[model]["members"] if member["role"] == role}

    @contextmanager
    def held_stream(self, model):
        """A stream whose worker is stopped. It gives that worker, and on leaving it must end with the whole text."""
        expected = self.text(model)
        (worker,) = map(psutil.Process, self.pids(model, "worker"))
        body = {**REQUEST, "model": model, "stream": True}
        with self.http.stream("POST", self.url("/v1/completions"), json=body) as response:
            lines = (line for line in response.raise_for_status().iter_lines() if line.startswith("data: {"))
            first_line = next(lines)
            worker.suspend()
            assert "tokenbus_open_requests 1" in self.http.get(self.url("/metrics")).text
            yield worker
            choices = [json.loads(line.removeprefix("data: "))["choices"][0] for line in [first_line, *lines]]
        assert "".join(choice["text"] for choice in choices) == expected
        assert choices[-1]["finish_reason"] == "length"


@pytest.fixture(scope="module")
def release(api_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    for seed, name in enumerate(["chat", "other"]):
        save_tiny_model(folder / "models" / name, seed=seed)
    entries = {file.name: file.read_text() for file in generate_keys(folder / "keygen")} | {"tenant-search": KEY}
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "tokenbus-keys"}, "stringData": entries}
    api_server.create_namespace(NAMESPACE)
    api_server.create(NAMESPACE, secret).raise_for_status()
    with Processes(folder) as processes:
        node = Node(api_server, NAMESPACE, processes, folder, claim_folders={"/models": folder / "models"})
        release = Release(api_server, node)
        release.upgrade()
        until(lambda: all(model["serving"] for model in release.models().values()), 120)
        yield release
        release.node.end_hooks()


def test_two_models_serve_a_tenant_and_no_stranger(release):
    assert release.text("chat") != release.text("other")
    assert release.node.http.post(release.url("/v1/completions"), json=REQUEST).status_code == 401
    metrics = release.node.http.get(release.gateway.url("metrics") + "/metrics").text
    assert 'tokenbus_tenant_generation_tokens_total{model="other",tenant="search"} 3000' in metrics


def test_the_gateway_exposes_what_the_autoscaler_asks_for(release):
    scalers = {each["metadata"]["name"]: each for each in render_example(OPTIONS) if each["kind"] == "ScaledObject"}
    query = scalers["tokenbus-a-chat-worker"]["spec"]["triggers"][0]["metadata"]["query"]
    assert not unexposed_names(query, release.node.http.get(release.gateway.url("metrics") + "/metrics").text)


def test_a_removed_model_finishes_its_stream(release):
    with release.held_stream("other") as worker:
        release.upgrade(models={"chat": release.values["models"]["chat"]})
        assert not any("other" in name for name in release.node.pods)
        assert release.models()["other"]["serving"]  # The gateway's file lags.
        release.node.update_volumes()
        until(lambda: "other" not in release.models())
        worker.resume()
    release.node.end_hooks()
    until(lambda: not worker.is_running())


def test_an_edit_moves_a_stream_to_a_new_bus_and_restarts_no_pod(release):
    pods = dict(release.node.pods)
    with release.held_stream("chat") as old_worker:  # It stays stopped, so only a new worker can end the stream.
        release.upgrade(models={"chat": {"settings": {"model": "/models/chat", "kv-cache-tokens": 8192}}})
        release.node.update_volumes()
    until(lambda: not old_worker.is_running())
    assert release.models()["chat"]["blocks"]["total"] == 8192 // 16
    assert release.node.pods == pods


def test_a_replaced_gateway_finishes_its_stream(release):
    old_gateway = release.gateway
    with release.held_stream("chat") as worker:
        release.upgrade(gateway={"image": "light:2"})
        until(lambda: "draining" in old_gateway.process.output())
        worker.resume()
    until(lambda: old_gateway.process.poll() is not None)
    assert old_gateway.process.returncode == 0


def test_an_upgrade_moves_a_stream_to_the_new_set(release):
    with release.held_stream("chat") as old_worker:
        release.upgrade(sets=[BLUE, GREEN])
        release.node.update_volumes()
        assert release.pids("chat", "worker") == {old_worker.pid}
        release.upgrade(sets=[GREEN])
        release.node.update_volumes()
    (worker,) = map(psutil.Process, release.pids("chat", "worker"))
    assert worker.ppid() == release.node.pods["tokenbus-green-chat-worker"].process.pid
    old_worker.resume()
