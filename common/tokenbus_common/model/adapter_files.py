"""Finding the files of LoRA adapters: first on the scheduler's host, then on each worker's."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenbus_common.digest import DIGEST_LENGTH
from tokenbus_common.errors import FatalError
from tokenbus_common.model.download import fetch_snapshot, local_folder
from tokenbus_common.protocol.model_info import PLACEHOLDERS, AdapterInfo, ModelInfo
from tokenbus_common.settings import ModelSettings, ModelSource

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MAX_ADAPTERS = 64  # Without --max-loras, every worker holds them all in memory.
MAX_ADAPTER_BYTES = 16 << 30  # of one file, which a worker reads whole
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
DEFAULT_MAX_LORA_RANK = 16
PEFT_DEFAULT_RANK = 8
ADAPTER_NAME = re.compile(r"\w[\w./:@+-]{0,199}", re.ASCII)


@dataclass(frozen=True)
class _Location:
    folder: Path
    commit: str | None  # None unless the adapter is from the Hub


@dataclass(frozen=True)
class RankLimits:
    """The largest LoRA ranks that a slot takes."""

    linear: int
    expert: int


@dataclass(frozen=True)
class AdapterFiles:
    """An adapter's two files in memory, where a trainer that overwrites them does no harm."""

    config: bytes
    weights: bytes

    @classmethod
    def read(cls, name: str, folder: Path) -> "AdapterFiles":
        _check_files(name, folder)
        try:
            return cls((folder / ADAPTER_CONFIG).read_bytes(), (folder / ADAPTER_WEIGHTS).read_bytes())
        except OSError as error:
            raise FatalError(f"cannot read the adapter {name}: {error}") from None

    def digest(self) -> str:
        hasher = hashlib.sha256(self.config)
        hasher.update(self.weights)
        return hasher.hexdigest()[:DIGEST_LENGTH]


def resolve_rank_limits(settings: ModelSettings) -> RankLimits:
    if not settings.max_loras:
        if settings.max_lora_rank is not None or settings.max_expert_lora_rank is not None:
            raise FatalError("--max-lora-rank and --max-expert-lora-rank need --max-loras")
        return RankLimits(linear=0, expert=0)
    linear = settings.max_lora_rank or DEFAULT_MAX_LORA_RANK
    expert = linear if settings.max_expert_lora_rank is None else settings.max_expert_lora_rank
    return RankLimits(linear, expert)


def fetch_adapter(adapter: AdapterInfo, local: ModelSource) -> AdapterFiles:
    """Download the adapter if this host lacks it, and read it. Files with another digest are refused."""
    folder = _locate(adapter.name, adapter.source, adapter.commit, local.download_dir).folder
    files = AdapterFiles.read(adapter.name, folder)
    if files.digest() != adapter.digest:
        raise FatalError(f"the files of the adapter {adapter.name} in {folder} have changed since the server read them")
    return files


def read_adapters(flag_value: str, model_name: str, download_dir: Path | None) -> list[AdapterInfo]:
    """The adapters that --lora-adapters lists. The whole list is checked before anything is downloaded."""
    adapters = []
    for name, source in parse_adapters(flag_value, model_name).items():
        location = _locate(name, source, commit=None, download_dir=download_dir)
        adapter = AdapterInfo(
            name=name,
            source=source if location.commit else str(location.folder),
            commit=location.commit,
            digest=_digest(name, location.folder),
        )
        adapters.append(adapter)
    return adapters


def check_ranks(model: ModelInfo, download_dir: Path | None) -> None:
    """Raises FatalError if one of the model's adapters is too wide for its slots. No tensor is read."""
    if not model.max_loras:
        return
    for adapter in model.adapters:
        folder = _locate(adapter.name, adapter.source, adapter.commit, download_dir).folder
        for layer_name, lora_rank in _read_ranks(adapter.name, folder).items():
            is_expert = "experts" in layer_name.split(".")
            limit = model.max_expert_lora_rank if is_expert else model.max_lora_rank
            if lora_rank > limit:
                flag = "--max-expert-lora-rank" if is_expert else "--max-lora-rank"
                raise FatalError(
                    f"the adapter {adapter.name} has the rank {lora_rank} in {layer_name}, but {flag} is {limit}"
                )


def has_changed(adapter: AdapterInfo, download_dir: Path | None) -> bool:
    """Whether the adapter's files are no longer those that were read."""
    folder = _locate(adapter.name, adapter.source, adapter.commit, download_dir).folder
    return _digest(adapter.name, folder) != adapter.digest


def adapter_folder(adapter: AdapterInfo, local: ModelSource) -> Path:
    """This host's copy of an adapter that the scheduler serves. A copy that differs is refused."""
    folder = _locate(adapter.name, adapter.source, adapter.commit, local.download_dir).folder
    if _digest(adapter.name, folder) != adapter.digest:
        raise FatalError(f"refused: the adapter {adapter.name} in {folder} differs from the one that the bus serves")
    return folder


def parse_adapters(flag_value: str, model_name: str) -> dict[str, str]:
    """Each adapter's folder or Hub id, by name."""
    sources: dict[str, str] = {}
    for entry in flag_value.split(","):
        name, _, source = map(str.strip, entry.partition("="))
        if not source:
            raise FatalError(f"--lora-adapters takes NAME=PATH,..., not {entry!r}")
        if not ADAPTER_NAME.fullmatch(name):
            raise FatalError(f"--lora-adapters: {name!r} is no name: use 1 to 200 letters, digits and _ . / : @ + -")
        if name in sources:
            raise FatalError(f"--lora-adapters names {name} twice")
        if name in (model_name, *PLACEHOLDERS):
            raise FatalError(f"--lora-adapters: the name {name} stands for the model itself")
        sources[name] = source
    if len(sources) > MAX_ADAPTERS:
        raise FatalError(f"--lora-adapters names {len(sources)} adapters; the limit is {MAX_ADAPTERS}")
    return sources


def _locate(name: str, source: str, commit: str | None, download_dir: Path | None) -> _Location:
    try:
        if source.startswith("~"):  # a shell does not expand it in the middle of a flag's value
            source = str(Path(source).expanduser())
        folder = None if commit else local_folder(source)
        if folder:
            return _Location(folder, commit=None)
        snapshot = fetch_snapshot(source, commit, [ADAPTER_CONFIG, ADAPTER_WEIGHTS], download_dir)
    except (FatalError, RuntimeError) as error:  # expanduser raises RuntimeError for an unknown user
        raise FatalError(f"the adapter {name}: {error}") from None
    return _Location(snapshot, commit=snapshot.name)


def _check_files(name: str, folder: Path) -> None:
    for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        if not (folder / file).is_file():
            raise FatalError(f"the adapter {name} has no {file} in {folder}; it must be in peft's safetensors format")
        if (folder / file).stat().st_size > MAX_ADAPTER_BYTES:
            raise FatalError(f"the {file} of the adapter {name} passes the limit of {MAX_ADAPTER_BYTES >> 30} GiB")


def _read_ranks(name: str, folder: Path) -> dict[str, int]:
    """The LoRA rank of each layer. As in a worker, the shapes decide, which peft makes from `r` and `rank_pattern`."""
    ranks: dict[str, int] = {}
    try:
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        for key, tensor in _read_header(folder / ADAPTER_WEIGHTS).items():
            if not key.endswith(".lora_A.weight"):
                continue
            module = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight").removesuffix(".base_layer")
            if module.endswith(".experts"):
                ranks.update(_stacked_expert_ranks(module, config))
            else:
                ranks[module] = int(tensor["shape"][0])
    except (OSError, ValueError, LookupError, TypeError, AttributeError, re.error) as error:
        raise FatalError(f"cannot read the adapter {name}: {error}") from None
    return ranks


def _read_header(weights_file: Path) -> Any:
    with weights_file.open("rb") as stream:
        num_bytes = int.from_bytes(stream.read(8), "little")
        if not 0 < num_bytes <= MAX_HEADER_BYTES:
            raise ValueError(f"{weights_file.name} is no safetensors file")
        return json.loads(stream.read(num_bytes))


def _stacked_expert_ranks(module: str, config: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """The shape of stacked experts has their number multiplied in, so their ranks come from the config."""
    rank_pattern = config.get("rank_pattern") or {}
    for target in config.get("target_parameters") or []:
        parameter = f"{module}.{target.rpartition('.')[2]}"
        if f".{parameter}".endswith(f".{target}"):
            ranks = (rank for pattern, rank in rank_pattern.items() if re.fullmatch(rf"(.*\.)?({pattern})", parameter))
            yield parameter, int(next(ranks, config.get("r", PEFT_DEFAULT_RANK)))


def _digest(name: str, folder: Path) -> str:
    """A hash of every byte, since adapters are small and two checkpoints of one training run are much alike."""
    _check_files(name, folder)
    try:
        config = (folder / ADAPTER_CONFIG).read_bytes()
        if not isinstance(json.loads(config), dict):
            raise ValueError("it must hold a JSON object")
        with (folder / ADAPTER_WEIGHTS).open("rb") as weights:
            return hashlib.file_digest(weights, lambda: hashlib.sha256(config)).hexdigest()[:DIGEST_LENGTH]
    except OSError as error:
        raise FatalError(f"cannot read the adapter {name}: {error}") from None
    except ValueError as error:
        raise FatalError(f"the {ADAPTER_CONFIG} of the adapter {name} is broken: {error}") from None
