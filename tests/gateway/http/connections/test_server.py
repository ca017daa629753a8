import socket

import pytest

from tokenbus_gateway.http.connections.server import listen


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
@pytest.mark.parametrize("client_host", ["::1", "127.0.0.1"])
def test_listening_on_every_ipv6_address_takes_ipv4_too(client_host):
    with listen("::", 0) as listener, socket.create_connection((client_host, listener.getsockname()[1])):
        connection, (peer, *_) = listener.accept()
        connection.close()
    assert peer.endswith(client_host)
