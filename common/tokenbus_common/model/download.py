"""Downloading files from the Hugging Face Hub. huggingface_hub itself obeys HF_TOKEN and HF_HUB_OFFLINE.

huggingface_hub is imported inside each function, so that a process that reads a folder saves the import.
"""

import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_common.watchdog import watchdog_paused

RETRY_PAUSES = (1, 2, 4, 8, 16)  # seconds. huggingface_hub does not retry its first request for a repository.
RETRY_STATUSES = (408, 429, 500, 502, 503, 504)
MAX_RETRY_AFTER = 300  # seconds, the window of the Hub's rate limits


def local_folder(source: str) -> Path | None:
    """The folder that `source` names, or None if `source` is to be taken for a Hub id."""
    if Path(source).is_dir():
        return Path(source).resolve()
    if source.startswith((".", "/", "~")):
        raise FatalError(f"there is no folder {source}")
    return None


def fetch_snapshot(
    repo_id: str, revision: str | None, patterns: list[str], cache_dir: Path | None, optional: tuple[str, ...] = ()
) -> Path:
    """The folder, named after its commit, that holds the files that match `patterns` or `optional`.

    The first pattern is the config file.
    With no Hub in reach the cache answers, and the files of `optional` may then be missing.
    """
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import IncompleteSnapshotError, LocalEntryNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    if cache_dir:
        cache_dir = cache_dir.expanduser().resolve()  # other processes are told the folder

    def snapshot(revision: str | None, allow_patterns: list[str]) -> str:
        return snapshot_download(repo_id, revision=revision, allow_patterns=allow_patterns, cache_dir=cache_dir)

    def download() -> str:
        try:
            return snapshot(revision, [*patterns, *optional])
        except IncompleteSnapshotError as error:
            if not optional:
                raise
            folder = snapshot(revision, patterns)
            log.warning("going on with the files that are cached", cause=str(error))
            return folder
        except LocalEntryNotFoundError as error:
            if not patterns or not _is_missing_listing(error):
                raise
            # A mirror can name a newer commit than it holds. As in transformers, the config's own commit then counts.
            config = hf_hub_download(repo_id, patterns[0], revision=revision, cache_dir=cache_dir)
            return snapshot(Path(config).parent.name, [*patterns, *optional])

    with warnings.catch_warnings(action="ignore"):  # HF_HUB_DISABLE_PROGRESS_BARS overrules these switches, and warns
        disable_progress_bars()
        try:
            return _download_with_retries(download, f"{repo_id}, which is no folder,")
        finally:
            enable_progress_bars()


def fetch_file(repo_id: str, commit: str | None, name: str, cache_dir: Path | None) -> Path:
    """One large file, with a progress bar."""
    from huggingface_hub import hf_hub_download

    def download() -> str:
        return hf_hub_download(repo_id, name, revision=commit, cache_dir=cache_dir)

    return _download_with_retries(download, f"{name} of {repo_id}")


def list_files(repo_id: str, commit: str, cache_dir: Path | None) -> dict[str, str]:
    """The git hash of every file of a commit, by path, from the listing that `fetch_snapshot` has cached.

    The result is empty where another tool has filled the cache and the Hub has been out of reach since.
    """
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        files = get_cached_repo_tree(repo_id, revision=commit, cache_dir=cache_dir)
    except CachedRepoTreeNotFoundError:
        return {}
    return {file.path: file.blob_id for file in files}


@watchdog_paused()
def _download_with_retries(download: Callable[[], str], description: str) -> Path:
    pauses = list(RETRY_PAUSES)
    while True:
        try:
            return Path(download())
        except Exception as error:  # the Hub's errors and its HTTP client's have no common base
            response = _http_response(error)
            status = response.status_code if response is not None else None
            if status not in RETRY_STATUSES or not pauses:
                hint = " (a private or gated repository needs HF_TOKEN)" if status in (401, 403) else ""
                cause = " ".join(str(error).split())
                raise FatalError(f"cannot get {description} from the Hugging Face Hub{hint}: {cause}") from None
        pause = max(pauses.pop(0), _retry_after(response))
        log.warning("the Hugging Face Hub is busy; trying again", status=status, seconds=pause)
        time.sleep(pause)


def _http_response(error: BaseException | None) -> Any:
    """The response behind an error, or None. With a cold cache, huggingface_hub wraps the HTTP error in its own."""
    while error is not None:
        response = getattr(error, "response", None)
        if response is not None:
            return response
        error = error.__cause__
    return None


def _is_missing_listing(error: BaseException) -> bool:
    response = _http_response(error)
    return response is not None and response.status_code == 404 and "/tree/" in response.url.path


def _retry_after(response: Any) -> int:
    seconds = response.headers.get("Retry-After", "")
    return min(int(seconds), MAX_RETRY_AFTER) if seconds.isdecimal() else 0
