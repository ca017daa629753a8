"""The bus's address: its two endpoints, and whether it may go without a key."""

import ipaddress
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import zmq

from tokenbus_common.bus.keys import read_key
from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.codec import MAX_MESSAGE_BYTES
from tokenbus_common.settings import BusSettings

TCP = re.compile(r"tcp://(\w[\w.-]*|\[[\w:.%]+\]):\d+", re.ASCII)
Socket = zmq.Socket[bytes]


@dataclass(frozen=True)
class BusAddress:
    name: str
    inbound: str  # the hub's PULL
    outbound: str  # the hub's XPUB
    folder: Path | None  # of an ipc bus
    key: tuple[bytes, bytes] | None  # public and secret; both ends hold the same pair

    @classmethod
    def parse(cls, settings: BusSettings) -> "BusAddress":
        name = settings.bus
        if name is None:
            raise FatalError("--bus is needed: the scheduler's address, such as tcp://127.0.0.1:5600")
        key = read_key(settings.bus_key) if settings.bus_key else None
        if folder := name.startswith("ipc://") and name.removeprefix("ipc://"):
            if len(f"{folder}/out".encode()) > zmq.IPC_PATH_MAX_LEN:
                raise FatalError(f"the bus folder {folder} is too long a path for a Unix socket")
            return cls(name, f"{name}/in", f"{name}/out", Path(folder), key)
        with suppress(ValueError):
            url = urlsplit(name)
            if url.hostname and url.port and url.port < 65535 and TCP.fullmatch(name):
                if not (key or settings.insecure_bus or is_loopback(url.hostname)):
                    raise FatalError(
                        f"the bus {name} reaches beyond this host, so it needs --bus-key (see `tokenbus keygen`); "
                        "--insecure-bus runs it open to anyone"
                    )
                return cls(name, name, f"{name.rpartition(':')[0]}:{url.port + 1}", None, key)
        raise FatalError(f"--bus must be tcp://HOST:PORT (0.0.0.0 for every interface) or ipc://FOLDER, not {name}")

    def socket(self, context: "zmq.Context[Any]", kind: int) -> Socket:
        socket: Socket = context.socket(kind)
        socket.linger = 0
        socket.sndhwm = socket.rcvhwm = 0  # PUB drops silently at a high-water mark; the protocol bounds the queues
        socket.maxmsgsize = MAX_MESSAGE_BYTES
        socket.tcp_keepalive = 1
        socket.ipv6 = "[" in self.name
        return socket


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
