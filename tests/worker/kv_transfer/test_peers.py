"""Blocks that go from one store to another over real sockets."""

import threading
from contextlib import ExitStack
from functools import partial

import pytest
import zmq

from tests.servers import free_ports, until
from tests.worker.kv_transfer.stores import HASHES, NUM_BLOCKS, Store
from tokenbus_common.bus.address import BusAddress
from tokenbus_common.bus.keys import generate_keys
from tokenbus_common.errors import FatalError
from tokenbus_common.settings import BusSettings, WorkerSettings
from tokenbus_worker.kv_transfer import peer_client
from tokenbus_worker.kv_transfer.peer_client import PeerClient
from tokenbus_worker.kv_transfer.peer_server import PeerServer

ALL = list(range(NUM_BLOCKS))
LOOPBACK = "tcp://127.0.0.1:5600"  # No hub is there, and nothing connects to it.


class Link:
    def __init__(self, servers):
        self.source = Store()
        self.source.announce(dict(enumerate(HASHES)))
        self.context = zmq.Context()
        self._servers = servers
        servers.callback(self.context.term)

    def listen(self, bus=LOOPBACK, key=None, **settings):
        self.bus = BusAddress.parse(BusSettings(bus=bus, bus_key=key))
        server = PeerServer(self.source, self.bus, self.context, WorkerSettings(**settings))
        self._servers.callback(server.close)
        self.address = server.address
        return self

    def connect(self, bus=None):
        return partial(PeerClient, bus or self.bus, self.context, self.address, self.source.block_bytes["full"])


@pytest.fixture
def link():
    with ExitStack() as servers:
        yield Link(servers)


@pytest.mark.parametrize("kind", ["ipc", "tcp", "encrypted"])
def test_every_block_arrives_whole(link, tmp_path_factory, kind):
    folder = tmp_path_factory.mktemp("bus")
    generate_keys(folder)
    link.listen(f"ipc://{folder}" if kind == "ipc" else LOOPBACK, folder / "bus.key" if kind == "encrypted" else None)
    target = Store()
    done = target.fetch(link.connect())
    assert (done.missing, done.failure) == ({"full": []}, None)
    assert target.copied_from(link.source) == ALL


@pytest.mark.parametrize("has_key", [True, False])
def test_only_a_holder_of_the_bus_key_gets_a_block(link, tmp_path, monkeypatch, has_key):
    monkeypatch.setattr(peer_client, "REPLY_TIMEOUT_SECONDS", 0.3)
    for name in ("ours", "theirs"):
        generate_keys(tmp_path / name)
    link.listen(key=tmp_path / "ours/bus.key")
    other_bus = BusAddress.parse(BusSettings(bus=LOOPBACK, bus_key=tmp_path / "theirs/bus.key" if has_key else None))
    done = Store().fetch(link.connect(other_bus))
    assert done.missing == {"full": HASHES}
    assert done.failure


@pytest.mark.parametrize("other", [{"kv_format": "other"}, {"rank": 1}])
def test_another_format_or_rank_is_refused(link, other):
    done = Store(**other).fetch(link.listen().connect())
    assert done.missing == {"full": HASHES}
    assert "another KV format" in done.failure


def test_a_block_that_is_lost_overwritten_or_damaged_on_the_way_is_missing(link, monkeypatch):
    source = link.source
    source.announce({1: None})
    read_row = source._read_row

    def disturb(entry, row):
        if entry.block == 5:
            source.announce({5: bytes(20)})
        checksum = read_row(entry, row)
        if entry.block == 9:
            row[-1] ^= 1
        return checksum

    monkeypatch.setattr(source, "_read_row", disturb)
    target = Store()
    done = target.fetch(link.listen().connect())
    assert (done.missing, done.failure) == ({"full": [HASHES[1], HASHES[5], HASHES[9]]}, None)
    assert target.copied_from(source) == [index for index in ALL if index not in (1, 5, 9)]


def test_an_offloaded_block_is_lent_from_the_host(link):
    source = link.source
    source._memories["full"].host_blocks[1] = source.block(3)
    source.announce({3: None})
    source.announce({1: HASHES[3]}, tier="host")
    target = Store()
    target.fetch(link.listen().connect())
    assert target.copied_from(source) == ALL


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_block_is_awaited_until_its_step_has_finished_and_a_cancelled_fetch_writes_no_more(link, is_cancelled):
    link.source.announce({11: HASHES[11]}, finishes=False)
    target = Store()
    job = target.new_job(link.listen().connect(), num_peer_steps=2)
    thread = threading.Thread(target=job.run)
    thread.start()
    until(lambda: target.copied_from(link.source) == ALL[:8])
    if is_cancelled:
        job.cancel()
    link.source.mirror.finish_step()
    thread.join()
    assert target.copied_from(link.source) == (ALL[:8] if is_cancelled else ALL)


def test_a_malformed_request_harms_no_other(link):
    link.listen()
    with link.context.socket(zmq.DEALER) as socket:
        socket.connect(link.address)
        for request in (b"", b"\xc1", b"\x81\x80\x01", b"\x80"):
            socket.send(request)
        assert Store().fetch(link.connect()).missing == {"full": []}
        socket.linger = 0


def test_workers_of_one_host_take_the_ports_from_the_given_one_on(link):
    first, second = free_ports(2)
    addresses = [link.listen(transfer_host="localhost", transfer_port=first).address for _ in range(2)]
    assert addresses == [f"tcp://localhost:{first}", f"tcp://localhost:{second}"]
    assert Store().fetch(link.connect()).missing == {"full": []}


def test_blocks_are_not_offered_beyond_the_host_of_a_bus_with_no_key(link):
    with pytest.raises(FatalError, match="needs --bus-key"):
        link.listen(transfer_host="worker.invalid")
