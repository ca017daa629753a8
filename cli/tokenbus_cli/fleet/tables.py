"""Reading the text of a config file into tables of known keys, and turning their values into groups of settings."""

import difflib
import os
import tomllib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from tokenbus_common.errors import FatalError
from tokenbus_common.settings import Settings

MAX_FILE_BYTES = 1 << 20  # as for a Kubernetes ConfigMap
MAX_SHOWN_KEY_CHARS = 100
PATH_FIELDS = {
    "bus_key",
    "chat_template",
    "disk_cache",
    "download_dir",
    "gpu_lock_dir",
    "health_file",
    "keys_file",
    "record",
    "sdk_key",
    "ssl_certfile",
    "ssl_keyfile",
    "weight_cache_dir",
}
SOURCE_FIELDS = {"model", "draft_model"}  # a path or a Hub id
LIST_FIELDS = {"allowed_media_domains", "allowed_origin", "api_key", "keys"}

Table = dict[str, Any]  # by the name of a settings field, which has underscores where a key has hyphens
Group = TypeVar("Group", bound=Settings)


def read_text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise FatalError(f"{file} is larger than the limit of {MAX_FILE_BYTES} bytes")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise FatalError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FatalError(f"{file} is not UTF-8 (at line {line})") from None


def read_toml(file: Path) -> dict[str, Any]:
    try:
        document = tomllib.loads(read_text(file))
        _refuse_nul(document, "")
        return document
    except ValueError as error:
        raise FatalError(f"{file} is not valid TOML: {error}") from None
    except RecursionError:
        raise FatalError(f"{file} is nested too deeply") from None


def check_table(value: object, path: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise FatalError(f"{path} must be a table, as in [{path}]")
    return value


def to_fields(value: object, path: str, known_fields: Collection[str]) -> Table:
    """The table with fields' names for its keys. `path` is the table's own, and empty for the top of the file."""
    table: Table = {}
    for key, entry in check_table(value, path).items():
        name = key.replace("-", "_")
        if name not in known_fields:
            similar = difflib.get_close_matches(name[:MAX_SHOWN_KEY_CHARS], known_fields, n=1, cutoff=0.75)
            advice = f"; did you mean {key_name(similar[0])}?" if similar else ""
            raise FatalError(f"{key_path(path, key[:MAX_SHOWN_KEY_CHARS])} is not a setting here{advice}")
        if name in table:
            raise FatalError(f"{key_path(path, name)} is set twice")
        table[name] = entry
    return table


def as_flag_values(table: Table, folder: Path) -> Table:
    """The values as the command line would give them. A relative path starts at `folder`."""
    return {name: _as_flag_value(name, value, folder) for name, value in table.items()}


def resolve_source(source: str, folder: Path) -> str:
    """A Hub id stays as it is."""
    path = folder / os.path.expanduser(source)
    return os.path.normpath(path) if source.startswith((".", "~")) or os.path.exists(path) else source


def build_group(group: type[Group], table: Table, path: str, own_fields: Iterable[str] = ()) -> Group:
    """The group from its fields in the table. An error quotes no value, since that may be a key.

    It names the field as part of `path` if it is one of `own_fields`, and else as a key at the top of the file.
    """
    try:
        return group(**{name: value for name, value in table.items() if name in group.model_fields})
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        message = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:  # a check that spans several settings names them itself
            raise FatalError(f"{path}: {message}" if path else message) from None
        name = str(problem["loc"][0])
        raise FatalError(f"{key_path(path if name in own_fields else '', name)}: {message}") from None


def key_name(field_name: str) -> str:
    return field_name.replace("_", "-")


def key_path(table_path: str, field_name: str) -> str:
    return f"{table_path}.{key_name(field_name)}" if table_path else key_name(field_name)


def _refuse_nul(value: object, path: str) -> None:
    """TOML can escape a NUL, which no path, flag or variable can hold."""
    if isinstance(value, dict):
        for key, entry in value.items():
            _refuse_nul(entry, key_path(path, key[:MAX_SHOWN_KEY_CHARS]))
    elif isinstance(value, list):
        for entry in value:
            _refuse_nul(entry, path)
    elif isinstance(value, str) and "\0" in value:
        raise FatalError(f"{path} has a NUL character")


def _as_flag_value(name: str, value: Any, folder: Path) -> Any:
    if name == "cuda_graphs" and isinstance(value, (int, list)):
        return ",".join(map(str, value)) if isinstance(value, list) else str(value)
    if not isinstance(value, str):
        return value
    if name in PATH_FIELDS:
        return folder / os.path.expanduser(value)
    if name in SOURCE_FIELDS and value:
        return resolve_source(value, folder)
    if name == "lora_adapters":
        return ",".join(_resolve_adapter(entry, folder) for entry in value.split(","))
    return (value,) if name in LIST_FIELDS else value


def _resolve_adapter(entry: str, folder: Path) -> str:
    """One NAME=PATH. A malformed entry stays as it is, for `parse_adapters` to refuse."""
    name, _, source = map(str.strip, entry.partition("="))
    return f"{name}={resolve_source(source, folder)}" if source else entry
