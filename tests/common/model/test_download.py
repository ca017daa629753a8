"""Models and adapters from a private Hub of our own, through the real huggingface_hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from tokenbus_common.errors import FatalError
from tokenbus_common.model.adapter_files import adapter_folder
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.settings import ModelSettings, ModelSource
from tokenbus_tokenizer.encoder import Encoder

COMMIT, TOKEN = "c" * 40, "made-up"
CODE = b"""
from transformers import PreTrainedTokenizerFast
from .marks import MARK

class Own(PreTrainedTokenizerFast):
    mark = MARK
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        self.server.requested.append(path)
        status, body = 200, files.get(path.rpartition("/")[2], b"")
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            status, body = 401, b"{}"
        elif "/tree/" in path:
            entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0" * 40} for name in files]
            body = json.dumps(entries).encode()
        elif path.startswith("/api/"):
            body = json.dumps(
                {"id": "our/model", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            ).encode()
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requested, server.files = [], {file.name: file.read_bytes() for file in tiny_model.iterdir()}
        server.files |= {"adapter_config.json": b"{}", "adapter_model.safetensors": b"weights"}
        server.files |= {"own.py": CODE, "marks.py": b"MARK = 7"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"  # huggingface_hub has read its variables on import
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "default"))
        monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server
        server.shutdown()


def fetch_all(cache):
    """What a scheduler and then a worker on its host fetch."""
    settings = ModelSettings(download_dir=cache, lora_adapters="tuned=our/adapter")
    info = ModelFiles("our/model", None, None, cache).model_info("our/model", settings)
    local = ModelSource(download_dir=cache)
    return info, [*ModelFiles.matching(info, local).weight_files(), adapter_folder(info.adapters[0], local)]


def test_everything_but_the_code_lands_in_the_download_dir(hub, tmp_path):
    info, paths = fetch_all(tmp_path / "cache")
    assert (info.commit, info.adapters[0].commit, info.adapters[0].source) == (COMMIT, COMMIT, "our/adapter")
    assert all(path.is_relative_to(tmp_path / "cache") for path in paths)
    assert ModelFiles.matching(info, ModelSource()).weight_files() == paths[:1]
    (other,) = ModelFiles.matching(info, ModelSource(download_dir=tmp_path / "other")).weight_files()
    assert other.is_relative_to(tmp_path / "other")
    assert not (tmp_path / "default").exists()
    assert not [path for path in hub.requested if path.endswith(".py")]


def test_a_refusal_names_the_token_and_does_not_show_it(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "mistyped")
    with pytest.raises(FatalError, match="HF_TOKEN") as refusal:
        fetch_all(tmp_path)
    assert "mistyped" not in str(refusal.value)


def test_offline_the_cache_answers_and_nothing_is_asked(hub, tmp_path, monkeypatch):
    online = fetch_all(tmp_path / "warm")
    hub.requested.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_all(tmp_path / "warm") == online
    with pytest.raises(FatalError, match="our/model"):
        fetch_all(tmp_path / "cold")
    assert not hub.requested


def test_with_the_hub_out_of_reach_the_cache_answers(hub, tmp_path):
    online = fetch_all(tmp_path)
    hub.shutdown()
    hub.server_close()
    assert fetch_all(tmp_path) == online


def test_a_tokenizers_own_code_is_fetched_and_run_only_on_trust(hub, tmp_path):
    described = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    config = json.loads(hub.files["config.json"]) | {"model_type": "own"}
    hub.files |= {"tokenizer_config.json": json.dumps(described).encode(), "config.json": json.dumps(config).encode()}
    files = ModelFiles("our/model", None, None, tmp_path)
    with pytest.raises(FatalError, match="--trust-remote-code"):
        Encoder(files)
    assert not list(files.folder.glob("*.py"))
    assert Encoder(files, trust_remote_code=True).tokenizer.mark == 7
    with pytest.raises(FatalError, match="--trust-remote-code"):
        Encoder(files)
