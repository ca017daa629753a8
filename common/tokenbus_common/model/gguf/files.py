"""A GGUF file, on this host or on the Hub, in the place of a model's folder."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tokenbus_common.digest import bytes_digest, json_digest
from tokenbus_common.errors import FatalError
from tokenbus_common.model.download import fetch_file
from tokenbus_common.model.files import ModelFiles, split_hub_quant
from tokenbus_common.model.gguf.config import read_config, read_generation_config
from tokenbus_common.model.gguf.reader import PART_SUFFIX, GgufFile, part_names
from tokenbus_common.model.gguf.vocabulary import GgufVocabulary

# These lie beside a model and have a type in their names too: a vision tower, and a draft head.
COMPANION_FILE = re.compile(r"(^|[-._/])mmproj|(^|/)mtp-", re.IGNORECASE)
MAX_NAMES_SHOWN = 40


class GgufFiles(ModelFiles):
    """The metadata and the weights are in one file, so every service that reads the model downloads all of it."""

    config_name = "metadata"
    # huggingface_hub warns if a request matches no file, and every repository has one of these.
    small_files: list[str] = []
    optional_files = (".gitattributes", "README.md")

    def __init__(
        self, model: str, revision: str | None, snapshot: str | None = None, download_dir: Path | None = None
    ) -> None:
        """`model` is the path of a file or of any part of a split one, or REPO:QUANT."""
        self.commit = None
        self._cache_dir = download_dir.expanduser().resolve() if download_dir else None
        if hub_quant := split_hub_quant(model):
            repo_id, quant = hub_quant
            self._open_snapshot(repo_id, revision, snapshot)
            self.source = model
            self._hub_names = _choose_parts(repo_id, quant, self._list_gguf_files())
            paths = [self._download(name) for name in self._hub_names]
            self.file = GgufFile(paths[0])
        elif revision:
            raise FatalError(f"--revision is for Hub models, and {model} is a file")
        else:
            self.folder = Path(model).parent.resolve()
            # A link keeps its own name, by which the other parts of a split file are found.
            self.file = GgufFile(self.folder / Path(model).name)
            self.source = str(self.file.path)
        self._config = read_config(self.file)

    def json(self, name: str) -> dict[str, Any]:
        """What the file of that name would hold. Files that happen to lie in the same folder are not read."""
        if name == "config.json":
            return dict(self._config)
        if name == "generation_config.json":
            return read_generation_config(self.file)
        if name == "tokenizer_config.json":
            return self._vocabulary.tokenizer_config()
        return {}

    def is_embedding_model(self) -> bool:
        return False

    def eos_token_ids(self) -> list[Any]:
        return self._vocabulary.eos_token_ids() if self.has_tokenizer() else []

    def has_tokenizer(self) -> bool:
        return self.file.get("tokenizer.ggml.model", str) is not None

    def has_tokenizer_json(self) -> bool:
        return False

    def tokenizer(self) -> Tokenizer:
        return self._vocabulary.tokenizer()

    def fetch_code(self, auto_class: str) -> None:
        """A GGUF file names no code."""

    def weight_files(self) -> list[Path]:
        return self.file.paths

    def fingerprint(self) -> str:
        """It covers the tensors' types too, so that one quantization is never taken for another."""
        types = {name: tensor.type_name for name, tensor in self.file.tensors.items()}
        vocabulary = [key.encode() + value for key, value in sorted(self.file.raw_values("tokenizer.").items())]
        return bytes_digest(json.dumps([self._config, types], sort_keys=True).encode(), *vocabulary)

    def file_hashes(self, patterns: list[str]) -> dict[str, str]:
        return {"the GGUF file's metadata": self.fingerprint()}

    def hub_digest(self) -> str | None:
        """Of this quantization's files alone. It tells them from the commit's others even with no listing."""
        if not self.commit:
            return None
        hashes = self._hub_files()
        return json_digest([hashes.get(name, f"{self.commit}/{name}") for name in self._hub_names])

    @cached_property
    def _vocabulary(self) -> GgufVocabulary:
        return GgufVocabulary(self.file)

    def _dense_weight_files(self) -> list[Path]:
        return []

    def _list_gguf_files(self) -> list[str]:
        cached_names = [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*.gguf")]
        return sorted(name for name in self._hub_files() or cached_names if name.endswith(".gguf"))

    def _download(self, name: str) -> Path:
        path = self.folder / name
        return path if path.is_file() else fetch_file(self._repo_id, self.commit, name, self._cache_dir)


def _choose_parts(repo_id: str, quant: str, names: list[str]) -> list[str]:
    """The parts of the one model whose name ends in `quant`, in upper or lower case."""
    models = {_model_name(name): name for name in names if not COMPANION_FILE.search(name)}
    wanted = _model_name(quant)
    ending = re.compile(rf"(^|[-._/]){re.escape(wanted)}$", re.IGNORECASE)
    matches = [wanted] if wanted in models else [model for model in models if ending.search(model)]
    if not matches:
        available = ", ".join(list(models)[:MAX_NAMES_SHOWN]) or "none"
        raise FatalError(f"{repo_id} has no GGUF file whose name ends in {quant}. It has {available}")
    if len(matches) > 1:
        choices = " or ".join(f"{repo_id}:{model}" for model in matches[:MAX_NAMES_SHOWN])
        raise FatalError(f"{repo_id} has several GGUF files whose names end in {quant}. Choose {choices}")
    return part_names(models[matches[0]])


def _model_name(file_name: str) -> str:
    return PART_SUFFIX.sub("", file_name).removesuffix(".gguf")
