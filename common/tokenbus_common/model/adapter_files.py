"""Finding the files of LoRA adapters: first on the scheduler's host, then on each worker's."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from tokenbus_common.digest import DIGEST_LENGTH, bytes_digest
from tokenbus_common.errors import FatalError
from tokenbus_common.model.download import fetch_snapshot, local_folder
from tokenbus_common.protocol.model_info import PLACEHOLDERS, SERVED_NAME, AdapterInfo
from tokenbus_common.settings import ModelSource

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MAX_ADAPTERS = 64  # Without --max-loras, every worker holds them all in memory.
MAX_ADAPTER_BYTES = 16 << 30  # of one file, which a worker reads whole


@dataclass(frozen=True)
class _Location:
    folder: Path
    commit: str | None  # None unless the adapter is from the Hub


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
        return bytes_digest(self.config, self.weights)


def find_folder(adapter: AdapterInfo, download_dir: Path | None) -> Path:
    """Downloads the adapter if this host lacks it. The files are not checked."""
    return _locate(adapter.name, adapter.source, adapter.commit, download_dir).folder


def fetch_adapter(adapter: AdapterInfo, local: ModelSource) -> AdapterFiles:
    """Download the adapter if this host lacks it, and read it. Files with another digest are refused."""
    folder = find_folder(adapter, local.download_dir)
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


def has_changed(adapter: AdapterInfo, download_dir: Path | None) -> bool:
    """Whether the adapter's files are no longer those that were read."""
    folder = find_folder(adapter, download_dir)
    return _digest(adapter.name, folder) != adapter.digest


def adapter_folder(adapter: AdapterInfo, local: ModelSource) -> Path:
    """This host's copy of an adapter that the scheduler serves. A copy that differs is refused."""
    folder = find_folder(adapter, local.download_dir)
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
        if not SERVED_NAME.fullmatch(name):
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
