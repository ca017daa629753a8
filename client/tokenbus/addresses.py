"""Gateway addresses: their form, and the choice between IPv4 and IPv6."""

import re
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress

LOOKUP_TIMEOUT_SECONDS = 1.0

_ADDRESS = re.compile(r"tcp://(\w[\w.-]*|\[[\w:.%]+\]):\d{1,5}")
_NAMED_ADDRESS = re.compile(r"tcp://(?![\d.]+:)(?P<name>[\w.-]+):(?P<port>\d+)")


def parse_addresses(address: str | Sequence[str]) -> list[str]:
    addresses = [address] if isinstance(address, str) else list(address)
    if not addresses or not all(map(_ADDRESS.fullmatch, addresses)):
        raise ValueError(f"an address must look like tcp://127.0.0.1:5555, not {address!r}")
    return addresses


def resolve_if_ipv6_only(address: str) -> str:
    """Replace a name that has only IPv6 addresses by the first of them. Any other address is returned as it is.

    libzmq tries one IP address of a name. With IPv6 on it would pick ::1 for localhost, and miss a gateway that
    listens on 127.0.0.1.
    """
    named = _NAMED_ADDRESS.fullmatch(address)
    if named is None:
        return address
    ip_addresses = _look_up(named["name"])
    is_ipv6_only = bool(ip_addresses) and all(":" in ip_address for ip_address in ip_addresses)
    return f"tcp://[{ip_addresses[0]}]:{named['port']}" if is_ipv6_only else address


def _look_up(name: str) -> list[str]:
    """Return nothing for a name that is unknown or slow to resolve. The caller's thread also keeps calls' timeouts."""
    ip_addresses: list[str] = []

    def query() -> None:
        with suppress(OSError, UnicodeError):  # The UnicodeError is for an empty or overlong label.
            records = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
            ip_addresses.extend([str(socket_address[0]) for *_, socket_address in records])

    thread = threading.Thread(target=query, name="tokenbus-lookup", daemon=True)
    thread.start()
    thread.join(LOOKUP_TIMEOUT_SECONDS)
    return list(ip_addresses)
