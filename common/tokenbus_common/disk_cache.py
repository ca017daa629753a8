"""A model's folder in --disk-cache, which its scheduler and its workers share."""

import errno
import os
import stat
from pathlib import Path

from tokenbus_common.digest import json_digest

PRIVATE_FOLDER_MODE = 0o700


def model_folder(disk_cache: Path, model_name: str) -> Path:
    """Makes the folder, and closes it to other users. Raises OSError, also if it is another user's."""
    disk_cache.mkdir(mode=PRIVATE_FOLDER_MODE, parents=True, exist_ok=True)
    folder = disk_cache / f"kv-{json_digest(model_name)}"
    folder.mkdir(mode=PRIVATE_FOLDER_MODE, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise PermissionError(errno.EACCES, f"{folder.name} is a link, or another user's")
    folder.chmod(PRIVATE_FOLDER_MODE)
    return folder
