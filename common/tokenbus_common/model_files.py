"""Finding a model's files, on the Hub or in a folder, and the card by which every process knows the model."""

import hashlib
import json
import os
import warnings
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from tokenbus_common.errors import FatalError, explain
from tokenbus_common.settings import ModelSettings, ModelSource

WEIGHT_INDEX = "model.safetensors.index.json"
IDENTIFYING_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
SENTENCE_FILES = ["modules.json", "sentence_bert_config.json", "*_Pooling/config.json"]
SMALL_FILES = [*IDENTIFYING_FILES, *SENTENCE_FILES, "generation_config.json", "special_tokens_map.json", WEIGHT_INDEX]


class Adapter(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str  # as clients know it
    source: str  # a Hub id, or an absolute path on the scheduler's host
    commit: str | None
    digest: str  # of its config and its weights


class ModelCard(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str  # as clients know it
    source: str  # a Hub id, or an absolute path on the scheduler's host
    commit: str | None  # None for a folder
    snapshot: str | None = None  # where the scheduler's host keeps that commit
    fingerprint: str  # of IDENTIFYING_FILES
    weights: str | None  # a digest, where the scheduler has the weights at hand
    random_weights: bool
    vocabulary: int
    end_tokens: list[int]
    max_input_tokens: int
    max_total_tokens: int
    embeds: bool = False  # a sentence-transformers model, which gives one vector in place of a reply
    chat_template: str | None = None  # in place of the model's own
    tool_call_format: str | None = None
    rope: dict[str, str | float] = {}  # in place of those parameters of the config's rope
    adapters: list[Adapter] = []


class ModelFiles:
    """A model's folder on this host. From the Hub, the weights come only when they are asked for."""

    def __init__(self, model: str, revision: str | None, snapshot: str | None = None) -> None:
        """`snapshot` is where this host may have that revision already, which saves asking huggingface_hub."""
        self.commit: str | None = None
        if Path(model).is_dir():
            if revision:
                raise FatalError(f"--revision is for Hub models, and {model} is a folder")
            self.folder = Path(model).resolve()
            self.source = str(self.folder)
        elif model.startswith((".", "/", "~")):
            raise FatalError(f"there is no folder {model}")
        else:
            self.source = model
            self.folder = Path(snapshot) if snapshot and os.path.isdir(snapshot) else _download(model, revision)
            self.commit = self.folder.name
        if not (self.folder / "config.json").exists():
            raise FatalError(f"{model} is no model: it has no config.json")

    @classmethod
    def matching(cls, card: ModelCard, own: ModelSource) -> "ModelFiles":
        """This host's copy of the model that the scheduler serves."""
        model = own.model or card.source
        same = model == card.source and not own.revision
        files = cls(model, card.commit, card.snapshot) if same else cls(model, own.revision)
        if files.commit and card.commit and files.commit != card.commit:
            raise FatalError(f"refused: this is {model} at {files.commit}; the bus serves {card.name} at {card.commit}")
        if files.fingerprint() != card.fingerprint:
            raise FatalError(f"refused: the config or tokenizer of {model} differs from that of the bus's {card.name}")
        return files

    def card(self, name: str, settings: ModelSettings) -> ModelCard:
        config, random = self.json("config.json"), settings.load_format == "random"
        context = config.get("max_position_embeddings")
        if not isinstance(context, int):
            raise FatalError(f"{name} cannot be served: its config.json has no max_position_embeddings")
        if embeds := (self.folder / "modules.json").exists():  # its vector counts as a reply of one token
            context = 1 + min(context, self.json("sentence_bert_config.json").get("max_seq_length") or context)
        total = settings.max_total_tokens or context
        if total > context:
            raise FatalError(f"--max-total-tokens is {total}, but the model's context length is {context}")
        if (settings.max_input_tokens or 0) >= total:
            raise FatalError(f"--max-input-tokens must be less than --max-total-tokens, which is {total}")
        if not random and not (self.folder / "tokenizer.json").exists():
            raise FatalError(f"{name} has no tokenizer.json")
        ends = [each.get("eos_token_id") for each in (config, self.json("generation_config.json"))]
        listed = [token for end in ends if end is not None for token in (end if isinstance(end, list) else [end])]
        try:
            return ModelCard(
                name=name,
                source=self.source,
                commit=self.commit,
                snapshot=self.commit and str(self.folder),
                fingerprint=self.fingerprint(),
                weights=None if random or self.commit else self.weights_digest(),
                random_weights=random,
                vocabulary=config.get("vocab_size", "missing"),
                end_tokens=listed,
                max_input_tokens=settings.max_input_tokens or total - 1,
                max_total_tokens=total,
                embeds=embeds,
                chat_template=settings.chat_template.read_text() if settings.chat_template else None,
                tool_call_format=settings.tool_call_format,
            )
        except (OSError, UnicodeError) as error:
            raise FatalError(f"cannot read a file of {name}: {error}") from None
        except ValidationError as error:
            raise FatalError(f"the config.json of {name} is broken: {explain(error)}") from None

    def config(self) -> dict[str, Any]:
        """config.json, as far as it concerns the model for text."""
        return self.json("config.json")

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
            path if (path := self.folder / name).is_file() else _download(self.source, self.commit, name)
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


def _download(model: str, revision: str | None, weight_file: str | None = None) -> Path:
    """Fetch one weight file, with a progress bar, or else the small files, without one."""
    from huggingface_hub import hf_hub_download, snapshot_download  # a process that reads a folder saves the import
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    try:
        if weight_file:
            return Path(hf_hub_download(model, weight_file, revision=revision))
        with warnings.catch_warnings(action="ignore"):  # HF_HUB_DISABLE_PROGRESS_BARS overrules these, and warns
            disable_progress_bars()
            folder = snapshot_download(model, revision=revision, allow_patterns=SMALL_FILES)
            enable_progress_bars()
        return Path(folder)
    except Exception as error:  # the Hub's errors and its HTTP client's have no common base
        cause = " ".join(str(error).split())
        wanted = f"{weight_file} of {model}" if weight_file else f"{model}, which is no folder,"
        raise FatalError(f"cannot get {wanted} from the Hugging Face Hub: {cause}") from None
