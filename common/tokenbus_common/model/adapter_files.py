"""Finding the files of LoRA adapters: for the card on the scheduler's host, and again on each worker's."""

import hashlib
import json
import re
from pathlib import Path

from tokenbus_common.errors import FatalError
from tokenbus_common.model.download import fetch_snapshot, local_folder
from tokenbus_common.model.info import PLACEHOLDERS, AdapterInfo
from tokenbus_common.settings import ModelSource

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MAX_ADAPTERS = 64  # every worker holds them all
NAME = re.compile(r"\w[\w./:@+-]{0,199}", re.ASCII)


def read_adapters(listing: str, model_name: str, download_dir: Path | None) -> list[AdapterInfo]:
    """From the text of --lora-adapters, all of which is checked before anything is fetched."""
    adapters = []
    for name, source in _parse(listing, model_name).items():
        folder, commit = _find(name, source, None, download_dir)
        place = source if commit else str(folder)
        adapters.append(AdapterInfo(name=name, source=place, commit=commit, digest=_digest(name, folder)))
    return adapters


def adapter_folder(adapter: AdapterInfo, own: ModelSource) -> Path:
    """This host's copy."""
    folder, _ = _find(adapter.name, adapter.source, adapter.commit, own.download_dir)
    if _digest(adapter.name, folder) != adapter.digest:
        raise FatalError(f"refused: the adapter {adapter.name} in {folder} differs from the one that the bus serves")
    return folder


def _parse(listing: str, model_name: str) -> dict[str, str]:
    sources: dict[str, str] = {}
    for entry in listing.split(","):
        name, _, source = map(str.strip, entry.partition("="))
        if not source:
            raise FatalError(f"--lora-adapters takes NAME=PATH,..., not {entry!r}")
        if not NAME.fullmatch(name):
            raise FatalError(f"--lora-adapters: {name!r} is no name: use 1 to 200 letters, digits and _ . / : @ + -")
        if name in sources:
            raise FatalError(f"--lora-adapters names {name} twice")
        if name in (model_name, *PLACEHOLDERS):
            raise FatalError(f"--lora-adapters: the name {name} stands for the model itself")
        sources[name] = source
    if len(sources) > MAX_ADAPTERS:
        raise FatalError(f"--lora-adapters names {len(sources)} adapters; the limit is {MAX_ADAPTERS}")
    return sources


def _find(name: str, source: str, commit: str | None, download_dir: Path | None) -> tuple[Path, str | None]:
    """Its folder and, if that is from the Hub, its commit."""
    try:
        if not commit and (folder := local_folder(str(Path(source).expanduser()) if source[0] == "~" else source)):
            return folder, None
        folder = fetch_snapshot(source, commit, [ADAPTER_CONFIG, ADAPTER_WEIGHTS], download_dir)
    except (FatalError, RuntimeError) as error:  # the second is for ~ with an unknown user
        raise FatalError(f"the adapter {name}: {error}") from None
    return folder, folder.name


def _digest(name: str, folder: Path) -> str:
    """Of every byte, since adapters are small and two checkpoints of one training run are much alike."""
    for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        if not (folder / file).is_file():
            raise FatalError(f"the adapter {name} has no {file} in {folder}; it must be in peft's safetensors format")
    try:
        config = (folder / ADAPTER_CONFIG).read_bytes()
        if not isinstance(json.loads(config), dict):
            raise ValueError("it must hold a JSON object")
        with (folder / ADAPTER_WEIGHTS).open("rb") as weights:
            return hashlib.file_digest(weights, lambda: hashlib.sha256(config)).hexdigest()[:16]
    except OSError as error:
        raise FatalError(f"cannot read the adapter {name}: {error}") from None
    except ValueError as error:
        raise FatalError(f"the {ADAPTER_CONFIG} of the adapter {name} is broken: {error}") from None
