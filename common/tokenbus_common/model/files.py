"""Finding a model's files, on the Hub or in a folder, and reading them."""

import hashlib
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenbus_common.digest import DIGEST_LENGTH, bytes_digest, json_digest
from tokenbus_common.errors import FatalError
from tokenbus_common.images.config import PREPROCESSOR_CONFIG, PROCESSOR_CHAT_TEMPLATE, PROCESSOR_CONFIG, VisionConfig
from tokenbus_common.json_types import Json
from tokenbus_common.model.config import text_config
from tokenbus_common.model.download import fetch_file, fetch_snapshot, list_files, local_folder
from tokenbus_common.model.embedding_config import MODEL_CONFIG, TRANSFORMER_CONFIG

if TYPE_CHECKING:
    from tokenizers import Tokenizer

SINGLE_WEIGHT_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
FINGERPRINTED_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
NAMED_CHAT_TEMPLATES = "additional_chat_templates/*.jinja"
SENTENCE_TRANSFORMERS_FILES = ["modules.json", TRANSFORMER_CONFIG, "*_Pooling/config.json", "*_Dense/config.json"]
DENSE_WEIGHT_FILES = f"*_Dense/{SINGLE_WEIGHT_FILE}"
SMALL_FILES = [
    *FINGERPRINTED_FILES,
    *SENTENCE_TRANSFORMERS_FILES,
    "generation_config.json",
    "special_tokens_map.json",
    SHARD_INDEX,
]
MODELOPT_CONFIG = "hf_quant_config.json"  # where older checkpoints of Model Optimizer have their quantization_config
PROCESSOR_FILES = (PREPROCESSOR_CONFIG, PROCESSOR_CONFIG)
# A cache that an earlier release filled lacks these.
OPTIONAL_FILES = (NAMED_CHAT_TEMPLATES, MODEL_CONFIG, MODELOPT_CONFIG, *PROCESSOR_FILES, PROCESSOR_CHAT_TEMPLATE)
NUM_WEIGHT_SAMPLES = 256  # of each file, for its digest
WEIGHT_SAMPLE_BYTES = 4096
HUB_QUANT = re.compile(r"(\w[\w.-]*/[\w.-]+):([^:]+)")


class ModelFiles:
    """A model's folder on this host. From the Hub, the weights are downloaded only when they are asked for."""

    config_name = "config.json"  # for messages
    small_files = SMALL_FILES
    optional_files: tuple[str, ...] = OPTIONAL_FILES

    def __init__(
        self, model: str, revision: str | None, snapshot: str | None = None, download_dir: Path | None = None
    ) -> None:
        """`model` is a folder or a Hub id. If the folder `snapshot` holds that revision, the Hub is not asked."""
        self.commit: str | None = None  # None for a folder
        self._cache_dir = download_dir.expanduser().resolve() if download_dir else None
        if folder := local_folder(model):
            if revision:
                raise FatalError(f"--revision is for Hub models, and {model} is a folder")
            self.folder = folder
            self.source = str(folder)
        else:
            self._open_snapshot(model, revision, snapshot)
            self.source = model
        if not (self.folder / "config.json").exists():
            raise FatalError(f"{model} is no model: it has no config.json{self.gguf_hint()}")

    def config(self) -> Json:
        """The text model's part of config.json."""
        config = text_config(self.json("config.json"))
        modelopt = self.json(MODELOPT_CONFIG).get("quantization")
        if isinstance(modelopt, dict) and modelopt.get("quant_algo") and not config.get("quantization_config"):
            config["quantization_config"] = {**modelopt, "quant_method": "modelopt"}
        return config

    def vision_config(self) -> VisionConfig | None:
        return VisionConfig.read(self.json("config.json"), self.json(PREPROCESSOR_CONFIG), self.json(PROCESSOR_CONFIG))

    def required_vision_config(self) -> VisionConfig:
        """For a member whose scheduler has found that the model sees."""
        vision = self.vision_config()
        if vision is None:
            raise FatalError(f"this copy of {self.source} lacks its {PREPROCESSOR_CONFIG} or {PROCESSOR_CONFIG}")
        return vision

    def json(self, name: str) -> Json:
        """The contents of a JSON file. A missing file counts as an empty object."""
        file = self.folder / name
        try:
            contents = json.loads(file.read_bytes()) if file.exists() else {}
        except (OSError, ValueError) as error:
            raise FatalError(f"cannot read {file}: {error}") from None
        if not isinstance(contents, dict):
            raise FatalError(f"{file} must hold a JSON object")
        return contents

    def eos_token_ids(self) -> list[Any]:
        """From every config that names any, in order. ModelInfo checks that they are integers."""
        token_ids = []
        for config in (self.config(), self.json("config.json"), self.json("generation_config.json")):
            eos = config.get("eos_token_id")
            if eos is None:
                continue
            for token_id in eos if isinstance(eos, list) else [eos]:
                if token_id not in token_ids:
                    token_ids.append(token_id)
        return token_ids

    def is_embedding_model(self) -> bool:
        return (self.folder / "modules.json").exists() or self.is_reranker()

    def is_reranker(self) -> bool:
        """Whether the model is a sequence classifier, unless sentence-transformers pools its hidden states instead."""
        is_classifier = "ForSequenceClassification" in str(self.json("config.json").get("architectures"))
        return is_classifier and not any(self.folder.glob("*_Pooling"))

    def has_tokenizer(self) -> bool:
        return self.has_tokenizer_json()

    def has_tokenizer_json(self) -> bool:
        """Whether transformers can load the tokenizer from the folder."""
        return (self.folder / "tokenizer.json").exists()

    def tokenizer(self) -> "Tokenizer":
        from tokenizers import Tokenizer  # The scheduler and the gateway save this import.

        try:
            return Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        except Exception as error:  # tokenizers raises nothing narrower
            raise FatalError(f"cannot read the tokenizer.json of {self.source}: {error}") from None

    def fetch_code(self, auto_class: str) -> None:
        """Download the repository's Python files. Only a process with --trust-remote-code may call this."""
        for config in (self.json("config.json"), self.config(), self.json("tokenizer_config.json")):
            _refuse_foreign_code(config.get("auto_map"), auto_class)
        if self.commit:
            # huggingface_hub warns if no file matches, and config.json always does.
            fetch_snapshot(self.source, self.commit, ["*.py", "config.json"], self._cache_dir)

    def weight_files(self) -> list[Path]:
        """The safetensors files, downloaded if need be."""
        return [self.weight_file(name) for name in self._weight_file_names()]

    def weight_file(self, name: str) -> Path:
        """One safetensors file, by its path in the model's folder, downloaded if need be."""
        path = self.folder / name
        if path.is_file():
            return path
        if not self.commit:
            raise FatalError(f"{self.source} has no {name}; weights must be in the safetensors format")
        return fetch_file(self.source, self.commit, name, self._cache_dir)

    def fingerprint(self) -> str:
        """A hash of the config, the tokenizer and the chat templates."""
        files = [self.folder / name for name in FINGERPRINTED_FILES]
        files += sorted(self.folder.glob(NAMED_CHAT_TEMPLATES))
        return bytes_digest(*(file.read_bytes() for file in files if file.exists()))

    def file_hashes(self, patterns: list[str]) -> dict[str, str]:
        """The hashes of the small files that match, by their paths in the model's folder."""
        hashes = {}
        for pattern in patterns:
            for path in self.folder.glob(pattern):
                name = path.relative_to(self.folder).as_posix()
                hashes[name] = bytes_digest(path.read_bytes())
        return hashes

    def weights_digest(self) -> str:
        """A hash of samples of the weights. It tells fine-tunes apart in milliseconds, but does not stop tampering."""
        digest = hashlib.sha256()
        for path in [*self.weight_files(), *self._dense_weight_files()]:
            size = path.stat().st_size
            with path.open("rb") as file:
                for sample in range(NUM_WEIGHT_SAMPLES):
                    file.seek(size * sample // NUM_WEIGHT_SAMPLES)
                    digest.update(file.read(WEIGHT_SAMPLE_BYTES))
        return digest.hexdigest()[:DIGEST_LENGTH]

    def hub_digest(self) -> str | None:
        """For a Hub model, a hash of its weights and code that needs no download and ignores files such as a README."""
        hashes = {path: blob for path, blob in self._hub_files().items() if path.endswith((".safetensors", ".py"))}
        return json_digest(hashes) if hashes else self.commit

    def gguf_hint(self) -> str:
        """The end of an error about a missing file, if the model has GGUF files."""
        if any(name.endswith(".gguf") for name in self._hub_files()):
            return f". To serve one of its GGUF files, name the quantization, as in {self._repo_id}:Q4_K_M"
        return ". To serve a GGUF file in it, name the file" if any(self.folder.glob("*.gguf")) else ""

    def _hub_files(self) -> dict[str, str]:
        return list_files(self._repo_id, self.commit, self._cache_dir) if self.commit else {}

    def _dense_weight_files(self) -> list[Path]:
        return sorted(self.folder.glob(DENSE_WEIGHT_FILES))

    def _open_snapshot(self, repo_id: str, revision: str | None, known_snapshot: str | None) -> None:
        self._repo_id = repo_id
        self.folder = self._find_snapshot(repo_id, revision, known_snapshot)
        self.commit = self.folder.name
        self._cache_dir = _cache_dir_of(self.folder)  # so that later downloads land in the same folder

    def _find_snapshot(self, repo_id: str, revision: str | None, known_snapshot: str | None) -> Path:
        if known_snapshot:
            folder = Path(known_snapshot)
            is_in_our_cache = self._cache_dir in (None, _cache_dir_of(folder))
            if is_in_our_cache and folder.is_dir():
                return folder
        return fetch_snapshot(repo_id, revision, self.small_files, self._cache_dir, optional=self.optional_files)

    def _weight_file_names(self) -> list[str]:
        """As in transformers, a single file wins over a shard index, which an earlier save may have left behind."""
        has_index = (self.folder / SHARD_INDEX).exists()
        if not has_index or (self.folder / SINGLE_WEIGHT_FILE).is_file() or SINGLE_WEIGHT_FILE in self._hub_files():
            return [SINGLE_WEIGHT_FILE]
        weight_map = self.json(SHARD_INDEX).get("weight_map", {})
        if not isinstance(weight_map, dict):
            raise FatalError(f"the weight_map in {self.folder / SHARD_INDEX} must be a JSON object")
        shards = {str(name) for name in weight_map.values()}
        return sorted(shards) or [SINGLE_WEIGHT_FILE]


def split_hub_quant(model: str) -> tuple[str, str] | None:
    """The two parts of REPO:QUANT, or None if `model` is anything else."""
    match = HUB_QUANT.fullmatch(model)
    return (match[1], match[2]) if match and not Path(model).exists() else None


def _refuse_foreign_code(auto_map: object, auto_class: str) -> None:
    """transformers would follow `other/repo--file.Class` to another repository, and a path out of the folder."""
    # Older tokenizer configs have a bare list in place of the map.
    classes = auto_map if isinstance(auto_map, dict) else {"AutoTokenizer": auto_map}
    for entry in (classes.get("AutoConfig"), classes.get(auto_class)):  # every auto class loads the config first
        references = entry if isinstance(entry, list) else [entry]
        for reference in map(str, references):
            module = reference.rpartition(".")[0]
            if "--" in reference or "/" in module:
                raise FatalError(
                    f"an auto_map names {reference}; --trust-remote-code admits only the repository's own code"
                )


def _cache_dir_of(snapshot: Path) -> Path:
    """A snapshot's path is CACHE/models--NAME/snapshots/COMMIT."""
    return snapshot.parent.parent.parent.resolve()
