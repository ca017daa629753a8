"""Models and adapters from a private Hub of our own, through the real huggingface_hub."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

from tests.gguf_files import convert
from tokenbus_common.errors import FatalError
from tokenbus_common.model.adapter_files import adapter_folder
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.info import read_model_info
from tokenbus_common.model.opening import open_model_files, open_served_files
from tokenbus_common.settings import ModelSettings, ModelSource
from tokenbus_tokenizer.encoder import Encoder

COMMIT = "c" * 40
TOKEN = "made-up"
RETRY_AFTER = 3
CODE = b"""
from transformers import PreTrainedTokenizerFast
from .marks import MARK

class Own(PreTrainedTokenizerFast):
    mark = MARK
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.requested.append(path)
        status, body = self.answer(path)
        pinned = re.search("[0-9a-f]{40}", path)
        self.send_response(status)
        self.send_header("X-Repo-Commit", pinned[0] if pinned else self.server.commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", len(body))
        if status == 429:
            self.send_header("Retry-After", RETRY_AFTER)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def answer(self, path):
        files = self.server.files
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, b"{}"
        for part, statuses in self.server.errors.items():
            if part in path and statuses:
                return statuses.pop(), b"{}"
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(contents), "oid": hashlib.sha1(contents).hexdigest()}
                for name, contents in files.items()
            ]
            return 200, json.dumps(tree).encode()
        if path.startswith("/api/"):
            commit = self.server.announced_commit or self.server.commit
            siblings = [{"rfilename": name} for name in files]
            return 200, json.dumps({"id": "our/model", "sha": commit, "siblings": siblings}).encode()
        _revision, _, name = unquote(path).partition("/resolve/")[2].partition("/")
        return 200, files.get(name, b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commit = COMMIT
        server.announced_commit = None  # what the API names, where that differs from the files' commit
        server.requested = []
        server.errors = {}  # by a part of the path: the statuses that its next requests get
        server.files = {file.name: file.read_bytes() for file in tiny_model.iterdir()}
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
    info = read_model_info(ModelFiles("our/model", None, None, cache), "our/model", settings)
    local = ModelSource(download_dir=cache)
    return info, [*open_served_files(info, local).weight_files(), adapter_folder(info.adapters[0], local)]


def test_everything_but_the_code_lands_in_the_download_dir(hub, tmp_path):
    info, paths = fetch_all(tmp_path / "cache")
    assert (info.commit, info.adapters[0].commit, info.adapters[0].source) == (COMMIT, COMMIT, "our/adapter")
    assert all(path.is_relative_to(tmp_path / "cache") for path in paths)
    assert open_served_files(info, ModelSource()).weight_files() == paths[:1]
    (other,) = open_served_files(info, ModelSource(download_dir=tmp_path / "other")).weight_files()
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


def served_info(cache):
    return read_model_info(ModelFiles("our/model", None, download_dir=cache), "our/model", ModelSettings())


def test_a_commit_that_changes_no_file_of_the_model_keeps_its_digest(hub, tmp_path):
    before = served_info(tmp_path)
    hub.commit = "d" * 40
    hub.files["README.md"] = b"A better description."
    after = served_info(tmp_path)
    assert after.commit != before.commit
    assert after.digest == before.digest
    assert after.weights_version == before.weights_version
    pinned = open_served_files(after, ModelSource(revision=before.commit, download_dir=tmp_path))
    assert pinned.commit == before.commit


@pytest.mark.parametrize("file", ["model.safetensors", "own.py"])
def test_a_commit_that_changes_the_weights_or_the_code_changes_the_digest(hub, tmp_path, file):
    before = served_info(tmp_path)
    hub.commit = "d" * 40
    hub.files[file] += b" "
    after = served_info(tmp_path)
    assert after.digest != before.digest
    with pytest.raises(FatalError, match=f"refused: this is our/model at {before.commit}"):
        open_served_files(after, ModelSource(revision=before.commit, download_dir=tmp_path))


def test_named_chat_templates_are_downloaded_and_count_in_the_fingerprint(hub, tmp_path):
    without = served_info(tmp_path / "first")
    hub.files["additional_chat_templates/tool_use.jinja"] = b"{{ tools }}"
    files = ModelFiles("our/model", None, download_dir=tmp_path / "second")
    assert Encoder(files).tokenizer.chat_template["tool_use"] == "{{ tools }}"
    assert files.fingerprint() != without.fingerprint


def test_offline_a_cache_without_the_named_chat_templates_still_opens(hub, tmp_path, monkeypatch):
    hub.files["additional_chat_templates/tool_use.jinja"] = b"{{ tools }}"
    folder = ModelFiles("our/model", None, download_dir=tmp_path).folder
    (folder / "additional_chat_templates/tool_use.jinja").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert ModelFiles("our/model", None, download_dir=tmp_path).folder == folder


def test_a_single_weight_file_on_the_hub_wins_over_a_stale_shard_index(hub, tmp_path):
    hub.files["model.safetensors.index.json"] = b'{"weight_map": {"a": "model-00001-of-00002.safetensors"}}'
    (weights,) = ModelFiles("our/model", None, download_dir=tmp_path).weight_files()
    assert weights.name == "model.safetensors"


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between tries, which take no time."""
    taken = []
    monkeypatch.setattr("time.sleep", taken.append)
    return taken


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("path", ["/api/", "/config.json", "/model.safetensors"])
def test_a_passing_error_of_the_hub_is_waited_out(hub, tmp_path, pauses, path, status):
    hub.errors[path] = [status] * 2
    _, paths = fetch_all(tmp_path)
    assert paths[0].read_bytes() == hub.files["model.safetensors"]
    assert not hub.errors[path]


def test_a_lasting_error_of_the_hub_is_named_after_a_few_tries(hub, tmp_path, pauses):
    hub.errors["/api/"] = [429] * 100
    with pytest.raises(FatalError, match=r"cannot get our/model.*429"):
        fetch_all(tmp_path)
    assert pauses == [RETRY_AFTER, RETRY_AFTER, 4, 8, 16]


def test_a_missing_repository_is_not_tried_again(hub, tmp_path, pauses):
    hub.errors["/api/"] = [404] * 100
    with pytest.raises(FatalError, match="404"):
        fetch_all(tmp_path)
    assert not pauses


def test_a_mirror_that_names_a_commit_it_lacks_serves_the_one_it_holds(hub, tmp_path):
    hub.announced_commit = "d" * 40
    hub.errors[hub.announced_commit] = [404] * 100
    info, paths = fetch_all(tmp_path)
    assert (info.commit, info.adapters[0].commit) == (COMMIT, COMMIT)
    assert paths[0].read_bytes() == hub.files["model.safetensors"]


@pytest.fixture
def gguf_hub(hub, tiny_model, tmp_path):
    contents = convert(tiny_model)
    contents.write(tmp_path / "tiny-Q4_K_M.gguf", split_max_tensors=15)
    hub.files = {f"Q4_K_M/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    whole = contents.write(tmp_path / "whole.gguf").read_bytes()
    names = ["tiny.f16.gguf", "tiny.bf16.gguf", "mmproj-F16.gguf", "tiny-Q6_K.gguf", "tiny-UD-Q6_K.gguf"]
    hub.files |= {name: whole + name.encode() for name in names} | {".gitattributes": b"*.gguf filter=lfs"}
    return hub


def test_only_the_named_quantization_is_downloaded_and_then_needs_no_hub(gguf_hub, monkeypatch, tmp_path):
    def info_of(model):
        return read_model_info(open_model_files(model, None), model, ModelSettings())

    info = info_of("our/model:q4_k_m")
    assert (info.source, info.commit) == ("our/model:q4_k_m", COMMIT)
    assert {path.rpartition("/")[2] for path in gguf_hub.requested if path.endswith(".gguf")} == {
        "tiny-Q4_K_M-00001-of-00002.gguf",
        "tiny-Q4_K_M-00002-of-00002.gguf",
    }
    on_another_host = open_served_files(info, ModelSource(download_dir=tmp_path / "other"))
    assert [path.is_relative_to(tmp_path / "other") for path in on_another_host.weight_files()] == [True, True]
    assert open_model_files("our/model:F16", None).weight_files()[0].name == "tiny.f16.gguf"
    assert info_of("our/model:tiny-Q6_K").digest != info.digest

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert info_of("our/model:q4_k_m") == info


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("our/model", "name the quantization"),
        ("our/model:Q2_K", "no GGUF file whose name ends in Q2_K. It has Q4_K_M/tiny-Q4_K_M, tiny-Q6_K"),
        ("our/model:Q6_K", "Choose our/model:tiny-Q6_K or our/model:tiny-UD-Q6_K"),
    ],
)
def test_a_quantization_that_is_missing_or_ambiguous_is_refused(gguf_hub, model, message):
    with pytest.raises(FatalError, match=message):
        open_model_files(model, None)
