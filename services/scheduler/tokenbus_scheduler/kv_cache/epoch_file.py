"""The epoch of the last `reset-cache`, in the scheduler's --disk-cache. It empties disks that were offline then."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from tokenbus_common.disk_cache import model_folder
from tokenbus_common.logs import log

FILE_NAME = "epoch.json"


class _Contents(BaseModel):
    version: int = 1
    epoch: int


class EpochFile:
    def __init__(self, disk_cache: Path, model_name: str) -> None:
        self._disk_cache = disk_cache
        self._model_name = model_name

    def read(self) -> int:
        try:
            return _Contents.model_validate_json(self._path().read_bytes()).epoch
        except FileNotFoundError:
            return 0
        except (OSError, ValidationError) as error:
            log.warning("cannot read when the disk cache was last reset", cause=str(error))
            return 0

    def write(self, epoch: int) -> None:
        try:
            partial = self._path().with_suffix(".partial")
            partial.touch(mode=0o600)
            partial.write_text(_Contents(epoch=epoch).model_dump_json())
            partial.replace(self._path())
        except OSError as error:
            log.warning("this reset may not reach a disk cache that is offline", cause=str(error))

    def _path(self) -> Path:
        return model_folder(self._disk_cache, self._model_name) / FILE_NAME
