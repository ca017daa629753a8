"""The bus's address: its two endpoints, its key, and the options that all of its sockets share."""

import ipaddress
import re
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import zmq

from tokenbus_common.bus.host_lookup import HostLookup
from tokenbus_common.bus.keys import KeyPair, read_key
from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.codec import MAX_MESSAGE_BYTES
from tokenbus_common.settings import BusSettings

TCP_ADDRESS = re.compile(r"tcp://(\w[\w.-]*|\[[\w:.%]+\]):\d+", re.ASCII)
MAX_PORT = 65534  # the bus takes the next port too
Socket = zmq.Socket[bytes]


@dataclass(frozen=True)
class BusAddress:
    name: str  # as given in --bus
    inbound: str  # the endpoint of the hub's PULL
    outbound: str  # the endpoint of the hub's XPUB
    ipc_folder: Path | None
    key: KeyPair | None  # the hub and its members hold the same pair
    _lookup: HostLookup = field(default_factory=HostLookup, init=False, compare=False, repr=False)

    @classmethod
    def parse(cls, settings: BusSettings) -> "BusAddress":
        """Raises FatalError if the address is malformed, or reaches beyond this host with no key."""
        name = settings.bus
        if name is None:
            raise FatalError("--bus is needed: the scheduler's address, such as tcp://127.0.0.1:5600")
        key = read_key(settings.bus_key) if settings.bus_key else None
        if name.startswith("ipc://") and name != "ipc://":
            return cls._parse_ipc(name, key)
        return cls._parse_tcp(name, key, insecure=settings.insecure_bus)

    @classmethod
    def _parse_ipc(cls, name: str, key: KeyPair | None) -> "BusAddress":
        folder = name.removeprefix("ipc://")
        if len(f"{folder}/out".encode()) > zmq.IPC_PATH_MAX_LEN:
            raise FatalError(f"the bus folder {folder} is too long a path for a Unix socket")
        return cls(name, inbound=f"{name}/in", outbound=f"{name}/out", ipc_folder=Path(folder), key=key)

    @classmethod
    def _parse_tcp(cls, name: str, key: KeyPair | None, *, insecure: bool) -> "BusAddress":
        host, port = _split_host_and_port(name)
        if not (key or insecure or is_loopback(host)):
            raise FatalError(
                f"the bus {name} reaches beyond this host, so it needs --bus-key (see `tokenbus keygen`); "
                "--insecure-bus runs it open to anyone"
            )
        scheme_and_host = name.rpartition(":")[0]
        return cls(name, inbound=name, outbound=f"{scheme_and_host}:{port + 1}", ipc_folder=None, key=key)

    @property
    def host(self) -> str:
        """Of a tcp:// address."""
        return _split_host_and_port(self.name)[0]

    @property
    def has_host_name(self) -> bool:
        """Whether the host has to be looked up."""
        if self.ipc_folder:
            return False
        try:
            ipaddress.ip_address(self.host)
        except ValueError:
            return True
        return False

    def look_up(self) -> Future[str | None]:
        """The host's present IP address, in brackets for IPv6, or None if its name is not found. Never blocks."""
        return self._lookup.start(self.host)

    def new_socket(self, context: "zmq.Context[Any]", socket_type: int, may_block: bool = True) -> Socket:
        """A socket with the bus's options, not yet bound or connected.

        Its `ipv6` depends on a lookup of the host's name. A caller that must not block sets that option itself.
        """
        socket: Socket = context.socket(socket_type)
        socket.linger = 0
        # PUB drops messages silently at a high-water mark, so there is none. The protocol bounds the queues.
        socket.sndhwm = 0
        socket.rcvhwm = 0
        socket.maxmsgsize = MAX_MESSAGE_BYTES
        socket.tcp_keepalive = 1
        if may_block:
            socket.ipv6 = self._needs_ipv6()
        return socket

    def _needs_ipv6(self) -> bool:
        """With IPv6 on, ZeroMQ tries only a name's IPv6 address. That would miss a hub that listens on IPv4 alone."""
        if not self.has_host_name:
            return is_ipv6_endpoint(self.name)
        ip = self._lookup.last_found or self._lookup.run(self.host)
        return ip is not None and ip.startswith("[")


def is_ipv6_endpoint(endpoint: str) -> bool:
    return endpoint.startswith("tcp://[")


def endpoint_at(ip: str, endpoint: str) -> str:
    """The TCP endpoint with a result of `BusAddress.look_up` for its host."""
    return f"tcp://{ip}:{endpoint.rpartition(':')[2]}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _split_host_and_port(name: str) -> tuple[str, int]:
    malformed = FatalError(f"--bus must be tcp://HOST:PORT (0.0.0.0 for every interface) or ipc://FOLDER, not {name}")
    if not TCP_ADDRESS.fullmatch(name):
        raise malformed
    try:
        url = urlsplit(name)
        port = url.port
    except ValueError:
        raise malformed from None
    if not url.hostname or not port or port > MAX_PORT:
        raise malformed
    return url.hostname, port
