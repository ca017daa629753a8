"""The commands for using and operating a server: chat, status, reset-cache, profile and keygen."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, Token

from tokenbus import Client
from tokenbus_cli.commands.chat import run_chat
from tokenbus_cli.commands.connection import connect_operator
from tokenbus_cli.commands.profile import write_profile
from tokenbus_cli.flags import BusFlags, ProfileFlags
from tokenbus_cli.fleet.private_bus import find_bus
from tokenbus_common.bus.keys import generate_keys
from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.control import HUB
from tokenbus_common.protocol.operator import CacheReset, ResetCache
from tokenbus_common.settings import BusSettings, ProfileSettings


def _flag_only(_type: object, tokens: Sequence[Token]) -> str | None:
    """TOKENBUS_MODEL says what `serve` loads, which need not be a served name, so it is no default for --model."""
    return next((token.value for token in tokens if token.source == "cli"), None)


ModelNameFlag = Annotated[
    str | None,
    Parameter(converter=_flag_only, show_env_var=False, help="The served name, where a server has several models."),
]


def chat(
    *,
    address: str = "tcp://127.0.0.1:5555",
    api_key: str | None = None,
    server_key: Path | None = None,
    model: ModelNameFlag = None,
    system: str | None = None,
    temperature: float = 0.7,
    max_tokens: int | None = None,
) -> None:
    """Talk to a running server.

    Args:
        address: The gateway's SDK port.
        api_key: One of the server's keys, where it has any.
        server_key: The sdk.pub file, where that port is encrypted.
        system: A system prompt.
        temperature: 0 takes the likeliest token each time.
        max_tokens: The longest reply. Default: up to the end of the context.
    """
    try:
        public_key = server_key.read_text("utf-8-sig") if server_key else None
        client = Client(address, api_key=api_key, server_key=public_key)
    except (OSError, ValueError) as error:
        raise FatalError(str(error)) from None
    with client:
        run_chat(client, system, {"model": model, "temperature": temperature, "max_tokens": max_tokens})


def status(*, url: str = "http://127.0.0.1:8000", api_key: str | None = None) -> None:
    """Show a running server's members and their load. The exit status is 1 unless it is serving.

    Args:
        url: The gateway's HTTP address.
        api_key: One of the server's keys, where it has any.
    """
    from tokenbus_cli.commands.status import show_status  # imported here, since no service needs httpx or rich

    if not show_status(url, api_key):
        sys.exit(1)


def reset_cache(*, model: ModelNameFlag = None, bus: BusFlags = BusSettings()) -> None:
    """Empty a running server's prefix cache. Without --bus, that of your one `tokenbus serve` on this host."""
    with connect_operator(find_bus(bus, model), model) as connection:
        connection.send(HUB, ResetCache(unix_time=int(time.time())))
        reply = connection.expect(CacheReset)
        print(f"the prefix cache has forgotten {reply.num_blocks} blocks")


def profile(
    *, model: ModelNameFlag = None, settings: ProfileFlags = ProfileSettings(), bus: BusFlags = BusSettings()
) -> None:
    """Record a torch trace of a worker's next steps. Without --bus, in your one `tokenbus serve` on this host."""
    write_profile(find_bus(bus, model), model, settings)


def keygen(folder: Path = Path("keys")) -> None:
    """Make the keys: bus.key for every service, sdk.key for gateways, and sdk.pub for their clients.

    Args:
        folder: Where to write them. Keys that are there already are kept.
    """
    written = generate_keys(folder)
    for file in written:
        print(f"wrote {file}")
    if not written:
        print(f"{folder} has its keys already")
