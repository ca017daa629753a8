"""The address of each model's bus, which every host works out by itself from the config file.

An address depends on the digest of the model's settings. So changed settings get a new bus beside the old one, and no
model's bus moves when another model comes or goes. Hosts of different versions must derive the same address.
"""

import re

from tokenbus_common.errors import FatalError

DEFAULT_PORT = 5600
NUM_DERIVED_BUSES = 1000  # Each takes two of the ports that follow the base address's own two.
MAX_FOLDER_NAME_CHARS = 32
TCP_BASE = re.compile(r"(?P<host>tcp://.+?)(?::(?P<port>\d{1,5}))?")


def is_whole_address(address: str) -> bool:
    """Whether it has more than a host."""
    match = TCP_BASE.fullmatch(address)
    return match is None or match["port"] is not None


def folder_name(model_name: str) -> str:
    """What stands before the digest in the name of a model's subfolder."""
    return re.sub(r"[^\w.-]", "_", model_name[-MAX_FOLDER_NAME_CHARS:], flags=re.ASCII)


def derive_address(base: str, name: str, digest: str) -> str:
    """A subfolder of an ipc:// address, or a port after that of a tcp:// address."""
    if base.startswith("ipc://"):
        return f"{base}/{folder_name(name)}-{digest}"
    match = TCP_BASE.fullmatch(base)
    if match is None:
        raise FatalError(f"a bus must be tcp://HOST, tcp://HOST:PORT or ipc://FOLDER, not {base}")
    index = 1 + int(digest, 16) % NUM_DERIVED_BUSES
    return f"{match['host']}:{int(match['port'] or DEFAULT_PORT) + 2 * index}"


def with_host_of(address: str, other: str) -> str:
    """The address with the host of `other`, if both are tcp:// addresses."""
    match = TCP_BASE.fullmatch(address)
    other_match = TCP_BASE.fullmatch(other)
    return f"{other_match['host']}:{match['port']}" if match and other_match else address
