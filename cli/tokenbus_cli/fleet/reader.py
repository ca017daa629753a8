"""Putting a command's flags and its config file together.

A model's own table comes first, then a flag or variable, then the top of the file.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenbus_cli.fleet.buses import derive_address, is_whole_address, with_host_of
from tokenbus_cli.fleet.config import FleetConfig, ModelConfig
from tokenbus_cli.fleet.tables import (
    Table,
    as_flag_values,
    build_group,
    check_table,
    key_name,
    read_toml,
    resolve_source,
    to_fields,
)
from tokenbus_cli.fleet.tenants import read_tenants
from tokenbus_common.bus.address import BusAddress
from tokenbus_common.bus.keys import KeyPair, read_key
from tokenbus_common.digest import json_digest
from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.model_info import PLACEHOLDERS, SERVED_NAME
from tokenbus_common.settings import (
    BusSettings,
    GatewaySettings,
    ModelSettings,
    ModelSource,
    ProcessSettings,
    RecordSettings,
    Replicas,
    Settings,
    SharedSettings,
    WorkerSettings,
)

MAX_MODELS = 64
MODEL_GROUPS = (ModelSettings, SharedSettings, WorkerSettings, Replicas, RecordSettings, BusSettings)
FIRST_MODEL_FIELDS = ("served_model_name", "lora_adapters")  # As flags, these are for the first MODEL alone.
ADAPTER_FIELDS = ("adapters", "lora_adapters")
MODEL_FIELDS = {"trust_remote_code"}.union(*(group.model_fields for group in MODEL_GROUPS))
TOP_FIELDS = MODEL_FIELDS | {"models", "tenants", *GatewaySettings.model_fields, *ProcessSettings.model_fields}
# What concerns a host with no gateway, beside its models. The two timeouts bound a drain.
INNER_FIELDS = {*ProcessSettings.model_fields, "graceful_termination_timeout", "recovery_timeout"}
MODEL_TABLE_FIELDS = MODEL_FIELDS - {"served_model_name"} | {"model", "adapters"}


@dataclass(frozen=True)
class CommandLine:
    flags: Table  # only those that were given, as flags or variables
    models: tuple[str, ...] = ()
    config_file: Path | None = None
    only: tuple[str, ...] = ()  # the models to run, by name; empty for all
    private_bus: str | None = None  # for the models that are given no bus
    needs_model: bool = True
    has_gateway: bool = True  # A host without one reads no tenants, and none of the gateway's own settings.


@dataclass(frozen=True)
class _ModelEntry:
    name: str
    path: str  # of its table, for errors
    table: Table
    written: dict[str, Any] = field(default_factory=dict)  # all that the file sets for it, with its paths unresolved
    has_base_bus: bool = False  # whether it takes --bus itself, and no address after that


def given_flags(*groups: Settings) -> Table:
    return {name: getattr(group, name) for group in groups for name in group.model_fields_set}


def read_config(command: CommandLine) -> FleetConfig:
    """Raises FatalError, naming the line or the key, for anything that can be found wrong without loading a model."""
    file = command.config_file
    folder = file.absolute().parent if file else Path.cwd()
    written_top = to_fields(read_toml(file), "", TOP_FIELDS) if file else {}
    model_tables = check_table(written_top.pop("models", {}), "models")
    tenant_tables = written_top.pop("tenants", {})
    defaults = as_flag_values(written_top, folder) | command.flags
    first_model_flags = {name: defaults.pop(name) for name in FIRST_MODEL_FIELDS if name in defaults}
    written_defaults = {name: value for name, value in written_top.items() if name in MODEL_FIELDS}
    written_for_first = {name: written_defaults.pop(name) for name in FIRST_MODEL_FIELDS if name in written_defaults}

    entries = _command_line_entries(command, first_model_flags, written_defaults, written_for_first)
    entries += [_file_entry(name, table, folder, written_defaults) for name, table in model_tables.items()]
    if not entries and command.needs_model:
        raise FatalError("there is no model: give MODEL, or a [models.NAME] table in --config")
    if len(entries) > MAX_MODELS:
        raise FatalError(f"there are {len(entries)} models; the limit is {MAX_MODELS}")
    has_shared_defaults = file is not None or len(entries) > 1
    models = [_build_model(entry, defaults, command, has_shared_defaults) for entry in entries]
    _check_distinct(models)

    if not models:  # `tokenbus check` takes a file whose model is to come from the command line.
        for group in MODEL_GROUPS:
            build_group(group, defaults, "")
    if not command.has_gateway:
        defaults = {name: value for name, value in defaults.items() if name in INNER_FIELDS}
        tenant_tables = {}
    gateway = build_group(GatewaySettings, defaults, "")
    return FleetConfig(
        models=[model for model in models if not command.only or model.name in command.only],
        process=build_group(ProcessSettings, defaults, ""),
        gateway=gateway,
        tenants=read_tenants(tenant_tables, folder, gateway.api_key),
        warnings=[
            f"{entry.name}: write max-loras in the file, or every edit of its adapters starts new workers"
            for entry in entries
            if _has_unwritten_slots(entry, defaults)
        ],
    )


def _command_line_entries(
    command: CommandLine, first_model_flags: Table, written_defaults: Table, written_for_first: Table
) -> list[_ModelEntry]:
    if not command.models:
        if first_model_flags and command.needs_model:
            names = " and ".join(map(key_name, first_model_flags))
            raise FatalError(f"{names}: only MODEL on the command line takes that; a [models.NAME] table has its own")
        return []
    first, *others = command.models
    # Other hosts' members join the first model at --bus. A private bus is shared only if nothing else needs it.
    has_base_bus = "bus" in command.flags or (command.config_file is None and not others)
    name = first_model_flags.get("served_model_name") or first
    written = written_defaults | written_for_first
    entries = [_ModelEntry(name, "", {**first_model_flags, "model": first}, written, has_base_bus=has_base_bus)]
    return entries + [_ModelEntry(model, "", {"model": model}, written_defaults) for model in others]


def _file_entry(name: str, value: object, folder: Path, written_defaults: Table) -> _ModelEntry:
    if not SERVED_NAME.fullmatch(name) or name in PLACEHOLDERS:
        raise FatalError(
            f"{name[:200]!r} is no name for a model: use 1 to 200 letters, digits and _ . / : @ + -, "
            f"and none of {', '.join(PLACEHOLDERS)}"
        )
    path = f"models.{name}"
    entries = check_table(value, path)
    if "model" not in entries and any(isinstance(entry, dict) and "model" in entry for entry in entries.values()):
        raise FatalError(f'{path} has no model; a name with a dot needs quotes, as in [models."qwen3.5"]')
    written = to_fields(value, path, MODEL_TABLE_FIELDS)
    if not isinstance(written.get("model"), str) or not written["model"]:
        raise FatalError(f'{path} needs model = "...": a Hub id, a folder or a GGUF file')
    table = as_flag_values(written, folder) | {"served_model_name": name}
    if adapters := check_table(table.pop("adapters", {}), f"{path}.adapters"):
        if "lora_adapters" in table:
            raise FatalError(f"{path} has both lora-adapters and a table of adapters")
        table["lora_adapters"] = _adapters_flag(adapters, f"{path}.adapters", folder)
    return _ModelEntry(name, path, table, written_defaults | written)


def _adapters_flag(adapters: dict[str, Any], path: str, folder: Path) -> str:
    entries = []
    for name, source in adapters.items():
        if not isinstance(source, str) or "=" in name or "," in name + resolve_source(source, folder):
            raise FatalError(f"{path}.{name[:200]} must be a folder or a Hub id, with no comma in it")
        entries.append(f"{name}={resolve_source(source, folder)}")
    return ",".join(entries)


def _build_model(entry: _ModelEntry, defaults: Table, command: CommandLine, has_shared_defaults: bool) -> ModelConfig:
    table = defaults | entry.table
    groups: dict[type[Settings], Any] = {
        group: build_group(group, table, entry.path, own_fields=entry.table) for group in MODEL_GROUPS
    }
    source = build_group(ModelSource, table | {"model": None, "revision": None}, entry.path, own_fields=entry.table)
    given_bus: BusSettings = groups[BusSettings]
    if not groups[Replicas].has_workers and not given_bus.bus:
        raise FatalError("--workers 0 needs a --bus that other hosts' workers can join")
    base = given_bus.bus or command.private_bus
    if base is None:
        raise FatalError(f"--bus is needed, or a bus in {entry.path}: the scheduler's host, such as tcp://scheduler")

    key = read_key(given_bus.bus_key) if given_bus.bus_key else None
    digest = _digest(entry, defaults, key)
    is_exact = is_whole_address(base) and (entry.has_base_bus or "bus" in entry.table)
    address = base if is_exact else derive_address(base, entry.name, digest)
    bus = given_bus.model_copy(update={"bus": address})
    BusAddress.parse(bus)
    return ModelConfig(
        name=entry.name,
        model=table["model"],
        bus=bus,
        digest=digest if command.config_file else "",
        listen_address=with_host_of(address, command.flags.get("bus", address)),
        bus_key=key,
        settings=groups[ModelSettings],
        source=source,
        shared=groups[SharedSettings],
        worker=groups[WorkerSettings],
        replicas=groups[Replicas],
        record=groups[RecordSettings],
        inherited_fields=_inherited_fields(entry, defaults) if has_shared_defaults else frozenset(),
    )


def _inherited_fields(entry: _ModelEntry, defaults: Table) -> frozenset[str]:
    names = defaults.keys() - entry.table.keys()
    if "prefill_workers" in names:  # which sets every worker's phase
        names.add("phase")
    return frozenset(names)


def _digest(entry: _ModelEntry, defaults: Table, key: KeyPair | None) -> str:
    """Flags and resolved paths differ between hosts, and are left out. So are the adapters, if they have slots."""
    written = entry.written
    if (defaults | entry.table).get("max_loras") and not _has_unwritten_slots(entry, defaults):
        written = {name: value for name, value in written.items() if name not in ADAPTER_FIELDS}
    return json_digest([entry.name, repr(sorted(written.items())), key and key.public.decode()])


def _has_unwritten_slots(entry: _ModelEntry, defaults: Table) -> bool:
    """Whether the file's adapters have slots only by a flag, which the other hosts on the model's bus do not see."""
    table = defaults | entry.table
    has_slots_by_flag = bool(table.get("max_loras")) and not entry.written.get("max_loras")
    has_written_adapters = any(name in entry.written for name in ADAPTER_FIELDS)
    return has_slots_by_flag and has_written_adapters and bool(table.get("bus"))


def _check_distinct(models: list[ModelConfig]) -> None:
    names: set[str] = set()
    names_by_bus: dict[str | None, str] = {}
    for model in models:
        for name in (model.name, *model.adapter_names):
            if name in names:
                raise FatalError(f"two models or adapters have the name {name}")
            names.add(name)
        other = names_by_bus.setdefault(model.bus.bus, model.name)
        if other != model.name:
            raise FatalError(f"the models {other} and {model.name} both have the bus {model.bus.bus}; give one another")
