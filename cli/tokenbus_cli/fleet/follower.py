"""Following the config file, and the key files that it names, while the server runs."""

import os
from pathlib import Path

from tokenbus_cli.fleet.config import FleetConfig
from tokenbus_cli.fleet.reader import CommandLine, read_config
from tokenbus_cli.fleet.tables import key_name
from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_common.settings import ProcessSettings

CHECK_SECONDS = 0.4
RETRY_SECONDS = 5.0  # while the file is wrong, since the cause may be a file that has yet to be mounted
# The gateway reads these once, when it opens its ports.
LISTENER_FIELDS = (
    "host",
    "port",
    "zmq_port",
    "metrics_port",
    "sdk_key",
    "ssl_certfile",
    "ssl_keyfile",
    "allowed_origin",
)

Signature = list[tuple[int, int, int] | None]


class ConfigFollower:
    def __init__(self, command: CommandLine, config: FleetConfig) -> None:
        self.config = config
        self.problem: str | None = None  # why the file, as it is now, is not in force
        self._command = command
        self._seen: Signature = []
        self._read: Signature = []
        self._next_check = 0.0
        self._next_retry = 0.0

    def poll(self, now: float, at_once: bool) -> bool:
        """Read the file if it has changed, or `at_once`. Returns whether `config` is new."""
        if now < self._next_check and not at_once:
            return False
        self._next_check = now + CHECK_SECONDS
        signature = [_signature(file) for file in self._files()]
        is_settled = signature == self._seen  # An editor that saves in place leaves the file empty for a moment.
        self._seen = signature
        is_due = signature != self._read or (self.problem is not None and now >= self._next_retry)
        if not at_once and not (is_settled and is_due):
            return False
        self._read = signature
        self._next_retry = now + RETRY_SECONDS
        return self._reload()

    def _reload(self) -> bool:
        try:
            config = read_config(self._command)
            _check_change(self.config, config)
        except Exception as error:  # No edit may end a server that runs.
            cause = str(error) if isinstance(error, FatalError) else repr(error)
            if cause != self.problem:
                log.error("the config file is wrong; all goes on as it was", cause=cause)
            self.problem = cause
            return False
        is_new = config != self.config
        if is_new or self.problem:
            log.info("the config file is in force", models=[model.name for model in config.models])
        self.problem = None
        self.config = config
        return is_new

    def _files(self) -> list[Path]:
        files = [self._command.config_file]
        files += [tenant.keys_file for tenant in self.config.tenants.values()]
        files += [model.bus.bus_key for model in self.config.models]
        return [file for file in files if file]


def _signature(file: Path) -> tuple[int, int, int] | None:
    """Links are followed, since Kubernetes updates a mounted file by replacing one."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def _check_change(old: FleetConfig, new: FleetConfig) -> None:
    changed = [name for name in LISTENER_FIELDS if getattr(old.gateway, name) != getattr(new.gateway, name)]
    changed += [
        name for name in ProcessSettings.model_fields if getattr(old.process, name) != getattr(new.process, name)
    ]
    if changed:
        raise FatalError(f"{', '.join(map(key_name, changed))} can change only with a restart")
    if old.needs_key and not new.needs_key:
        raise FatalError("with no tenant and no api-key, anyone could use the server; that takes a restart")
