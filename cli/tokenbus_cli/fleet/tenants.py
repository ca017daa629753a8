"""The [tenants] of a config file."""

import re
from pathlib import Path

from tokenbus_cli.fleet.tables import as_flag_values, build_group, check_table, read_text, to_fields
from tokenbus_common.errors import FatalError
from tokenbus_common.settings import TenantSettings

MAX_TENANTS = 1000
TENANT_NAME = re.compile(r"\w[\w.@+-]{0,63}", re.ASCII)


def read_tenants(tables: object, folder: Path, api_keys: tuple[str, ...]) -> dict[str, TenantSettings]:
    """By name, each with the keys of its `keys_file` among its own. `api_keys` are those of --api-key."""
    tables = check_table(tables, "tenants")
    if len(tables) > MAX_TENANTS:
        raise FatalError(f"there are {len(tables)} tenants; the limit is {MAX_TENANTS}")
    tenants = {}
    owners = dict.fromkeys(api_keys, "api-key")
    for name, table in tables.items():
        if not TENANT_NAME.fullmatch(name):
            raise FatalError(f"{name[:100]!r} is no name for a tenant: use 1 to 64 letters, digits and _ . @ + -")
        path = f"tenants.{name}"
        tenants[name] = _read_tenant(table, path, folder)
        for key in tenants[name].keys:
            if owners.setdefault(key, path) != path:
                raise FatalError(f"{path} has a key that {owners[key]} has too")
    return tenants


def _read_tenant(table: object, path: str, folder: Path) -> TenantSettings:
    """An empty list of keys is allowed, and shuts the tenant out."""
    fields = as_flag_values(to_fields(table, path, TenantSettings.model_fields), folder)
    if "keys" not in fields and "keys_file" not in fields:
        raise FatalError(f"{path} needs keys or keys-file")
    tenant = build_group(TenantSettings, fields, path, own_fields=fields)
    if tenant.keys_file is None:
        return tenant
    lines = [line.strip() for line in read_text(tenant.keys_file).splitlines()]
    fields["keys"] = (*tenant.keys, *(line for line in lines if line and not line.startswith("#")))
    return build_group(TenantSettings, fields, path, own_fields=fields)
