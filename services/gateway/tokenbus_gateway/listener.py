"""The listening socket of a public port."""

import socket

from tokenbus_common.errors import FatalError


def listen(host: str, port: int, *, flag: str, backlog: int) -> socket.socket:
    """`flag` names the port in an error. The host `::` takes IPv4 too."""
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server(
            (host, port),
            family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
            backlog=backlog,
            dualstack_ipv6=is_ipv6 and socket.has_dualstack_ipv6(),
        )
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]  # Python appends the address in parentheses.
        raise FatalError(f"cannot listen on {host}:{port} ({flag}): {cause}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Each accepted connection inherits it.
    return listener
