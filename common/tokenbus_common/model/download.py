"""Fetching files from the Hugging Face Hub. huggingface_hub itself obeys HF_TOKEN and HF_HUB_OFFLINE."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenbus_common.errors import FatalError


def local_folder(source: str) -> Path | None:
    """The folder that `source` names, or None if it is to be taken for a Hub id."""
    if Path(source).is_dir():
        return Path(source).resolve()
    if source.startswith((".", "/", "~")):
        raise FatalError(f"there is no folder {source}")
    return None


def fetch_snapshot(repo_id: str, revision: str | None, patterns: list[str], cache_dir: Path | None) -> Path:
    """The folder, named after its commit, that has the matching files. With no Hub in reach, the cache answers."""
    from huggingface_hub import snapshot_download  # a process that reads a folder saves the import
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    cache_dir = cache_dir.expanduser().resolve() if cache_dir else None  # other processes are told the folder
    # HF_HUB_DISABLE_PROGRESS_BARS overrules these switches, and warns.
    with _explained(f"{repo_id}, which is no folder,"), warnings.catch_warnings(action="ignore"):
        disable_progress_bars()
        try:
            return Path(snapshot_download(repo_id, revision=revision, allow_patterns=patterns, cache_dir=cache_dir))
        finally:
            enable_progress_bars()


def fetch_file(repo_id: str, commit: str | None, name: str, cache_dir: Path | None) -> Path:
    """One large file, with a progress bar."""
    from huggingface_hub import hf_hub_download

    with _explained(f"{name} of {repo_id}"):
        return Path(hf_hub_download(repo_id, name, revision=commit, cache_dir=cache_dir))


@contextmanager
def _explained(wanted: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub's errors and its HTTP client's have no common base
        refused = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
        hint = " (a private or gated repository needs HF_TOKEN)" if refused else ""
        cause = " ".join(str(error).split())
        raise FatalError(f"cannot get {wanted} from the Hugging Face Hub{hint}: {cause}") from None
