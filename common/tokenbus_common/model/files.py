"""Finding a model's files, on the Hub or in a folder, and drawing its card up from them."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tokenbus_common.errors import FatalError, explain
from tokenbus_common.model.adapter_files import read_adapters
from tokenbus_common.model.config import Context, read_context, text_config
from tokenbus_common.model.download import fetch_file, fetch_snapshot, local_folder
from tokenbus_common.model.info import ModelInfo
from tokenbus_common.settings import ModelCopy, ModelSettings

WEIGHT_INDEX = "model.safetensors.index.json"
IDENTIFYING_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
SENTENCE_FILES = ["modules.json", "sentence_bert_config.json", "*_Pooling/config.json"]
SMALL_FILES = [*IDENTIFYING_FILES, *SENTENCE_FILES, "generation_config.json", "special_tokens_map.json", WEIGHT_INDEX]


class ModelFiles:
    """A model's folder on this host. From the Hub, the weights come only when they are asked for."""

    def __init__(
        self, model: str, revision: str | None, snapshot: str | None = None, download_dir: Path | None = None
    ) -> None:
        """`snapshot` is where this host may have that revision already, which saves asking huggingface_hub."""
        self.commit: str | None = None
        self._cache = download_dir and download_dir.expanduser().resolve()
        if folder := local_folder(model):
            if revision:
                raise FatalError(f"--revision is for Hub models, and {model} is a folder")
            self.folder, self.source = folder, str(folder)
        else:
            if snapshot and Path(snapshot).is_dir() and self._cache in (None, _cache_of(Path(snapshot))):
                self.folder = Path(snapshot)
            else:
                self.folder = fetch_snapshot(model, revision, SMALL_FILES, self._cache)
            self.source, self.commit = model, self.folder.name
            self._cache = _cache_of(self.folder)  # so that later files land in the same folder
        if not (self.folder / "config.json").exists():
            raise FatalError(f"{model} is no model: it has no config.json")

    @classmethod
    def matching(cls, card: ModelInfo, own: ModelCopy) -> "ModelFiles":
        """This host's copy of the model that the scheduler serves."""
        model = own.model or card.source
        same = model == card.source and not own.revision
        revision, snapshot = (card.commit, card.snapshot) if same else (own.revision, None)
        files = cls(model, revision, snapshot, own.download_dir)
        if files.commit and card.commit and files.commit != card.commit:
            raise FatalError(f"refused: this is {model} at {files.commit}; the bus serves {card.name} at {card.commit}")
        if files.fingerprint() != card.fingerprint:
            raise FatalError(f"refused: the config or tokenizer of {model} differs from that of the bus's {card.name}")
        return files

    def model_info(self, name: str, settings: ModelSettings) -> ModelInfo:
        config, random = self.config(), settings.load_format == "random"
        name, embeds = settings.served_model_name or name, (self.folder / "modules.json").exists()
        if embeds and (settings.lora_adapters or settings.rope_factor):
            flag = "--lora-adapters" if settings.lora_adapters else "--rope-factor"
            raise FatalError(f"{flag} cannot be used with an embedding model")
        context = read_context(name, config, settings)
        if embeds:  # its vector counts as a reply of one token
            most = min(context.usual, self.json("sentence_bert_config.json").get("max_seq_length") or context.usual)
            context = Context(1 + most, 1 + most)
        total = settings.max_total_tokens or context.usual
        if total > context.longest:
            raise FatalError(f"--max-total-tokens is {total}, but the model's context length is {context.longest}")
        if (settings.max_input_tokens or 0) >= total:
            raise FatalError(f"--max-input-tokens must be less than --max-total-tokens, which is {total}")
        if not random and not (self.folder / "tokenizer.json").exists():
            raise FatalError(f"{name} has no tokenizer.json")
        adapters = read_adapters(settings.lora_adapters, name, settings.download_dir) if settings.lora_adapters else []
        configs = config, self.json("config.json"), self.json("generation_config.json")  # a wrapper may name more
        ends = [each.get("eos_token_id") for each in configs]
        listed = [token for end in ends if end is not None for token in (end if isinstance(end, list) else [end])]
        try:
            return ModelInfo(
                name=name,
                source=self.source,
                commit=self.commit,
                snapshot=self.commit and str(self.folder),
                fingerprint=self.fingerprint(),
                weights_digest=None if random or self.commit else self.weights_digest(),
                random_weights=random,
                vocab_size=config.get("vocab_size", "missing"),
                eos_token_ids=[token for index, token in enumerate(listed) if token not in listed[:index]],
                max_input_tokens=settings.max_input_tokens or total - 1,
                max_total_tokens=total,
                is_embedding_model=embeds,
                chat_template=settings.chat_template.read_text() if settings.chat_template else None,
                tool_call_format=settings.tool_call_format,
                rope=context.rope,
                adapters=adapters,
            )
        except (OSError, UnicodeError) as error:
            raise FatalError(f"cannot read a file of {name}: {error}") from None
        except ValidationError as error:
            raise FatalError(f"the config.json of {name} is broken: {explain(error)}") from None

    def config(self) -> dict[str, Any]:
        """config.json, as far as it concerns the model for text."""
        return text_config(self.json("config.json"))

    def fetch_code(self, auto_class: str) -> None:
        """Bring the repository's Python files into the folder. Only for a process with --trust-remote-code."""
        for config in (self.json("config.json"), self.config(), self.json("tokenizer_config.json")):
            _refuse_foreign_code(config.get("auto_map"), auto_class)
        if self.commit:
            fetch_snapshot(self.source, self.commit, ["*.py", "config.json"], self._cache)  # it warns of no match

    def json(self, name: str) -> dict[str, Any]:
        """A file's contents, or nothing if there is no such file."""
        file = self.folder / name
        try:
            contents = json.loads(file.read_bytes()) if file.exists() else {}
        except (OSError, ValueError) as error:
            raise FatalError(f"cannot read {file}: {error}") from None
        if not isinstance(contents, dict):
            raise FatalError(f"{file} must hold a JSON object")
        return contents

    def weight_files(self) -> list[Path]:
        shards = self.json(WEIGHT_INDEX).get("weight_map", {})
        if not isinstance(shards, dict):
            raise FatalError(f"the weight_map in {self.folder / WEIGHT_INDEX} must be a JSON object")
        names = sorted(set(map(str, shards.values()))) or ["model.safetensors"]
        for name in names:
            if not self.commit and not (self.folder / name).is_file():
                raise FatalError(f"{self.source} has no {name}; weights must be in the safetensors format")
        return [
            path if (path := self.folder / name).is_file() else fetch_file(self.source, self.commit, name, self._cache)
            for name in names
        ]

    def fingerprint(self) -> str:
        files = [self.folder / name for name in IDENTIFYING_FILES]
        return hashlib.sha256(b"".join(file.read_bytes() for file in files if file.exists())).hexdigest()[:16]

    def weights_digest(self) -> str:
        """Samples of each file. That tells two fine-tunes apart in milliseconds; it is no guard against tampering."""
        digest = hashlib.sha256()
        for path in self.weight_files():
            size = path.stat().st_size
            with path.open("rb") as file:
                for sample in range(256):
                    file.seek(size * sample // 256)
                    digest.update(file.read(4096))
        return digest.hexdigest()[:16]


def _refuse_foreign_code(auto_map: object, auto_class: str) -> None:
    """transformers would follow `other/repo--file.Class` to another repository, and a path out of the folder."""
    named = auto_map if isinstance(auto_map, dict) else {"AutoTokenizer": auto_map}  # its older form
    for entry in (named.get("AutoConfig"), named.get(auto_class)):  # every class loads the config first
        for name in map(str, entry if isinstance(entry, list) else [entry]):
            if "--" in name or "/" in name.rpartition(".")[0]:
                raise FatalError(f"an auto_map names {name}; --trust-remote-code admits only the repository's own code")


def _cache_of(snapshot: Path) -> Path:
    """A snapshot is CACHE/models--NAME/snapshots/COMMIT."""
    return snapshot.parent.parent.parent.resolve()
