import socket

import pytest

from tokenbus_gateway.listener import listen


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
@pytest.mark.parametrize("client_host", ["::1", "127.0.0.1"])
def test_listening_on_every_ipv6_address_takes_ipv4_too(client_host):
    listener = listen("::", 0, flag="--port", backlog=1)
    with listener, socket.create_connection((client_host, listener.getsockname()[1])):
        connection, (peer, *_) = listener.accept()
        connection.close()
    assert peer.endswith(client_host)


def test_an_accepted_connection_sends_each_token_at_once():
    listener = listen("127.0.0.1", 0, flag="--port", backlog=1)
    with listener, socket.create_connection(listener.getsockname()), listener.accept()[0] as connection:
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
