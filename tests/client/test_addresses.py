"""How the client finds a gateway by its name."""

import asyncio
import socket
import threading

import pytest

from tests.gateway.fakes import AnsweringTable, sdk_port
from tokenbus import AsyncClient, addresses

IPV4_RECORD = (socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", 0))
IPV6_RECORD = (socket.AF_INET6, socket.SOCK_STREAM, 0, "", ("::1", 0, 0, 0))


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def generate_by_name(listening_host):
    async def scenario():
        async with sdk_port(AnsweringTable(), host=listening_host) as address:
            port = address.rpartition(":")[2]
            async with AsyncClient(f"tcp://localhost:{port}") as client:
                return await client.generate("a")

    return asyncio.run(scenario()).text


@pytest.mark.skipif(not has_ipv6_loopback(), reason="this host has no IPv6")
def test_a_name_with_only_an_ipv6_address_is_reached(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: [IPV6_RECORD])
    assert generate_by_name("::1") == "x"


def test_a_name_with_both_kinds_of_address_is_reached_over_ipv4(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: [IPV6_RECORD, IPV4_RECORD])
    assert generate_by_name("127.0.0.1") == "x"


def test_a_lookup_that_hangs_does_not_hold_the_client(monkeypatch):
    test_has_ended = threading.Event()
    monkeypatch.setattr(addresses, "LOOKUP_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: test_has_ended.wait() and [])
    try:
        assert generate_by_name("127.0.0.1") == "x"
    finally:
        test_has_ended.set()
