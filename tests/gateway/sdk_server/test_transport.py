"""The port's ZMTP and CurveZMQ, against libzmq's."""

import select
import socket

import msgpack
import pytest
import zmq
from zmq.utils import z85

from tests.gateway.sdk_server.ports import HELLO, PING, TIMEOUT_SECONDS, generate, running_port
from tokenbus import Client, UnavailableError
from tokenbus_common.bus.keys import generate_keys
from tokenbus_gateway.sdk_server.transport import zmtp
from tokenbus_gateway.sdk_server.transport.curve import CurveMechanism
from tokenbus_gateway.sdk_server.transport.reader import Answer, Message, MessageReader, Progress

MAX_FRAME_BYTES = 1000


def test_frames_of_each_size_around_the_short_header_pass_both_ways(key_folder):
    with running_port(key_folder, finishes=False) as port:
        dealer = port.dealer(routing_id=b"mine")
        for length in range(100, 300):
            assert dealer.exchange(generate(length, prompt="a" * length)) == {"type": "opened", "id": length}
            assert dealer.receive()["type"] == "piece"
            attempt = list(port.table.requests)[-1].route.attempt
            port.call(lambda attempt=attempt, length=length: port.table.send_token(attempt, "b" * (length - 100)))
            assert dealer.receive()["text"] == "b" * (length - 100)


def test_zeromq_heartbeats_are_answered(key_folder):
    with running_port(key_folder) as port:
        dealer = port.dealer(heartbeat_ivl=20, heartbeat_timeout=500)
        assert not dealer.socket.poll(800)  # Without an answer, libzmq would disconnect meanwhile.
        assert dealer.exchange(PING)["type"] == "pong"


@pytest.mark.parametrize(("port_has_key", "client_has_key"), [(True, False), (False, True), (True, True)])
def test_a_missing_or_wrong_server_key_is_named(tmp_path, port_has_key, client_has_key):
    generate_keys(tmp_path)
    wrong_key = zmq.curve_keypair()[0].decode() if client_has_key else None
    with running_port(tmp_path if port_has_key else None) as port:
        client = Client(port.address, server_key=wrong_key, connect_timeout=0)
        with client, pytest.raises(UnavailableError, match="server_key"):
            client.generate("a")
        port.assert_serves()


class EncryptedSession:
    """A reader that has been through the handshake with a libzmq client, and has yet to see that client's hello."""

    def __init__(self):
        public_key, secret_key = zmq.curve_keypair()
        self.secret_key = z85.decode(secret_key)
        self.mechanism = CurveMechanism(self.secret_key)
        self.reader = MessageReader(self.mechanism)
        self.handshake = b""
        with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
            dealer.linger = 0
            dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
            dealer.curve_serverkey = public_key
            with socket.create_server(("127.0.0.1", 0)) as listener:
                dealer.connect(f"tcp://127.0.0.1:{listener.getsockname()[1]}")
                peer, _ = listener.accept()
            with peer:
                self._shake_hands(peer)
                dealer.send(msgpack.packb(HELLO))
                self.hello_frame = peer.recv(4096)

    def _shake_hands(self, peer):
        peer.sendall(zmtp.greeting(b"CURVE"))
        while not self.mechanism.is_ready:
            assert select.select([peer], [], [], TIMEOUT_SECONDS)[0]
            data = peer.recv(4096)
            assert data
            self.handshake += data
            for event in feed(self.reader, data):
                peer.sendall(event.data)


def feed(reader, data):
    reader.buffer += data
    events = iter(lambda: reader.next_event(MAX_FRAME_BYTES), Progress.NEEDS_BYTES)
    return [event for event in events if event is not Progress.CONSUMED_BYTES]


def test_a_replayed_frame_is_refused():
    session = EncryptedSession()
    assert feed(session.reader, session.hello_frame) == [Message(msgpack.packb(HELLO))]
    with pytest.raises(zmtp.ZmtpError, match="replayed"):
        feed(session.reader, session.hello_frame)


def test_a_replayed_handshake_is_refused():
    session = EncryptedSession()
    with pytest.raises(zmtp.ZmtpError, match="cookie"):
        feed(MessageReader(CurveMechanism(session.secret_key)), session.handshake)


def test_a_frame_with_any_byte_changed_is_refused():
    session = EncryptedSession()
    for position in range(2, len(session.hello_frame)):  # after the header, which is not encrypted
        changed = bytearray(session.hello_frame)
        changed[position] ^= 1
        with pytest.raises(zmtp.ZmtpError):
            feed(session.reader, changed)


def test_a_plain_or_a_reflected_frame_is_refused():
    session = EncryptedSession()
    hello = msgpack.packb(HELLO)
    for data in (zmtp.pack_frame(hello), session.mechanism.encode(hello)):
        with pytest.raises(zmtp.ZmtpError):
            feed(session.reader, data)


def test_replies_are_encrypted_and_never_share_a_nonce():
    mechanism = EncryptedSession().mechanism
    frames = {mechanism.encode(b"a secret") for _ in range(10)}
    assert len(frames) == 10
    assert not any(b"a secret" in frame for frame in frames)


def test_a_handshake_frame_that_is_cut_short_is_refused():
    session = EncryptedSession()
    hello_end = zmtp.GREETING_BYTES + 2 + 200
    greeting_and_hello = session.handshake[:hello_end]
    for length in range(0, 120, 7):
        mechanism = CurveMechanism(session.secret_key)
        reader = MessageReader(mechanism)
        (welcome,) = feed(reader, greeting_and_hello)
        assert isinstance(welcome, Answer)
        initiate = b"\x08INITIATE" + mechanism._cookie + bytes(length)
        with pytest.raises(zmtp.ZmtpError, match="handshake failed"):
            feed(reader, zmtp.pack_frame(initiate))


def test_a_session_key_of_low_order_is_refused():
    session = EncryptedSession()
    hello = bytearray(session.handshake[zmtp.GREETING_BYTES + 2 :][:200])
    hello[80:112] = bytes(32)
    with pytest.raises(zmtp.ZmtpError, match="handshake failed"):
        CurveMechanism(session.secret_key).handshake(bytes(hello))
