"""The server's side of `tokenbus.launch`: ports and a key of its own, and an end with the program that launched it.

Standard input is the control socket. One line of JSON goes out when the server is ready, and nothing comes in.
"""

import json
import os
import secrets
import signal
import socket
import sys
import threading
import time
from contextlib import suppress

from tokenbus_cli.commands.banner import gateway_addresses
from tokenbus_common.bus.keys import read_key
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.settings import GatewaySettings

STDIN_FILENO = 0
STOP_TIMEOUT = 10.0
PORT_FIELDS = ("port", "zmq_port")


class Launcher:
    """The link to the launching program. The server must run with `gateway` in place of the given settings."""

    def __init__(self, gateway: GatewaySettings) -> None:
        self._reserved_ports: list[socket.socket] = []
        self.gateway = self._make_private(gateway)
        # Until the supervisor takes this signal over, an exception unwinds a download and removes the bus's folder.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        threading.Thread(target=self._stop_with_launcher, daemon=True).start()

    def report_ready(self, _models: list[ModelInfo]) -> None:
        url, address = gateway_addresses(self.gateway)
        report = {
            "url": url,
            "address": address,
            "api_key": self.gateway.api_key[0] if self.gateway.api_key else None,
            "server_key": read_key(self.gateway.sdk_key).public.decode() if self.gateway.sdk_key else None,
        }
        with suppress(OSError):  # the launcher has ended, and the server is about to
            os.write(STDIN_FILENO, json.dumps(report).encode() + b"\n")

    def _make_private(self, gateway: GatewaySettings) -> GatewaySettings:
        """A server on a port that was asked for is meant for other programs too, so no key is drawn for it."""
        unset_ports = [name for name in PORT_FIELDS if name not in gateway.model_fields_set]
        update: dict[str, object] = {name: self._reserve_port() for name in unset_ports}
        if len(unset_ports) == len(PORT_FIELDS) and not gateway.api_key:
            update["api_key"] = (secrets.token_hex(),)
        return gateway.model_copy(update=update)

    def _reserve_port(self) -> int:
        """Linux gives a bound port to nobody who asks for a free one, yet lets the gateway listen on it."""
        reservation = socket.socket()
        self._reserved_ports.append(reservation)
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        return int(reservation.getsockname()[1])

    def _stop_with_launcher(self) -> None:
        with suppress(OSError):
            os.read(STDIN_FILENO, 1)  # returns when the socket closes
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(self.gateway.graceful_termination_timeout + STOP_TIMEOUT)
        os._exit(1)  # the services end with this process
