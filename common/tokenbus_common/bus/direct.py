"""Sockets from member to member, for bulk data that must not pass through the hub. They use the bus's key.

An address is an endpoint of ZeroMQ. One with SCHEDULER_HOST is on the scheduler's host, by whatever name each member
knows that.
"""

import secrets
import socket as sockets

import zmq

from tokenbus_common.bus.address import BusAddress, Socket, is_loopback
from tokenbus_common.bus.keys import present_key
from tokenbus_common.errors import FatalError

SCHEDULER_HOST = "*"
WILDCARD_HOSTS = ("0.0.0.0", "::")
NUM_PORTS = 64  # from --transfer-port on


def bind_direct_socket(socket: Socket, bus: BusAddress, host: str | None, first_port: int | None) -> str:
    """Listen where the bus's members can connect, or on every interface if `host` is given. Returns the address."""
    if bus.ipc_folder and (host or first_port):
        raise FatalError("--transfer-host and --transfer-port need a --bus that is tcp://")
    try:
        if bus.ipc_folder:
            return _bind_beside_bus(socket, bus)
        if host and not is_loopback(host) and is_loopback(bus.host) and not bus.key:
            raise FatalError(f"--transfer-host {host} reaches beyond this host, so it needs --bus-key")
        if host:
            interface = sockets.gethostbyname(host) if is_loopback(host) and ":" not in host else "*"
        elif bus.host in WILDCARD_HOSTS:
            host, interface = SCHEDULER_HOST, "*"
        else:
            host = interface = _address_towards(bus.host, is_ipv6=bool(socket.ipv6))
        socket.ipv6 = socket.ipv6 or ":" in host
        return _endpoint(host, _bind_port(socket, interface, first_port))
    except (OSError, zmq.ZMQError) as error:
        raise FatalError(f"cannot listen for other workers: {error}") from None


def connect_direct_socket(socket: Socket, bus: BusAddress, address: str) -> None:
    if address.startswith(f"tcp://{SCHEDULER_HOST}:"):
        address = _endpoint(bus.host, address.rpartition(":")[2])
    socket.ipv6 = socket.ipv6 or "[" in address
    present_key(socket, bus.key)
    socket.connect(address)


def _bind_beside_bus(socket: Socket, bus: BusAddress) -> str:
    """Returns no address if the folder's path leaves no room for the name."""
    address = f"{bus.name}/kv-{secrets.token_hex(4)}"
    if len(address.removeprefix("ipc://").encode()) > zmq.IPC_PATH_MAX_LEN:
        return ""
    socket.bind(address)
    return address


def _address_towards(host: str, is_ipv6: bool) -> str:
    """Connecting a UDP socket sends nothing, but chooses the interface."""
    with sockets.socket(sockets.AF_INET6 if is_ipv6 else sockets.AF_INET, sockets.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        address: str = probe.getsockname()[0]
        return address


def _bind_port(socket: Socket, interface: str, first_port: int | None) -> str:
    ports = ["*"] if first_port is None else [str(port) for port in range(first_port, first_port + NUM_PORTS)]
    for port in ports:
        try:
            socket.bind(_endpoint(interface, port))
        except zmq.ZMQError as error:
            if error.errno != zmq.EADDRINUSE or port == ports[-1]:
                raise
        else:
            break
    return socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]


def _endpoint(host: str, port: str) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
