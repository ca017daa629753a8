"""The server's side of CurveZMQ, which encrypts a connection: https://rfc.zeromq.org/spec/26/.

libsodium does the cryptography. This module only lays out the frames:

    client: HELLO      its session key, and a box that proves that it knows the server's public key
    server: WELCOME    a box with the server's session key and a cookie
    client: INITIATE   the cookie, and a box with its permanent key, which vouches for its session key
    server: READY      a box with the socket's properties
    both:   MESSAGE    a box with the flags and the body of one frame

As with a libzmq socket that has no authenticator, any permanent key of a client is accepted. Where libzmq departs from
the specification, this module follows libzmq: a MESSAGE's nonce names its sender, the server keeps its session key
from HELLO on, and only the session key in a vouch is compared.
"""

import hmac
import secrets
import struct

from nacl.exceptions import CryptoError
from nacl.public import Box, PrivateKey, PublicKey

from tokenbus_gateway.sdk_server.transport.zmtp import (
    READY,
    ROUTER_PROPERTIES,
    Frame,
    FrameHeader,
    ZmtpError,
    pack_frame,
)

_HELLO = b"\x05HELLO\x01\x00"  # with the version, 1.0
_WELCOME = b"\x07WELCOME"
_INITIATE = b"\x08INITIATE"
_MESSAGE = b"\x07MESSAGE"

_HELLO_LAYOUT = struct.Struct("8s 72x 32s 88s")  # name, padding, session key, counter and box
_INITIATE_LAYOUT = struct.Struct("9s 96s")  # name, cookie; a counter and a box follow
_VOUCH_LAYOUT = struct.Struct("32s 16s 80s")  # permanent key, nonce, box; the properties follow

_COOKIE_BYTES = 96
_COUNTER_BYTES = 8
_RANDOM_NONCE_BYTES = 16
_MAC_BYTES = 16

# These flags are the first byte inside a MESSAGE's box.
_FLAG_MORE = 1
_FLAG_COMMAND = 2


class CurveMechanism:
    name = b"CURVE"
    overhead_bytes = len(_MESSAGE) + _COUNTER_BYTES + _MAC_BYTES + 1
    is_ready = False

    # HELLO sets these.
    _session_box: Box  # between the two session keys
    _own_session_key: PrivateKey
    _peer_session_key: bytes

    def __init__(self, secret_key: bytes) -> None:
        self._secret_key = secret_key
        self._cookie: bytes | None = None  # random, because the connection itself keeps the session keys
        # The nonce of a box is a prefix that names its purpose, and a counter that its sender never repeats.
        self._own_counter = 0
        self._peer_counter = -1

    def handshake(self, body: bytes) -> bytes:
        try:
            reply = self._on_hello(body) if self._cookie is None else self._on_initiate(body, self._cookie)
        except (CryptoError, struct.error):
            raise ZmtpError("the CURVE handshake failed; the peer may have another server_key") from None
        return pack_frame(reply, is_control=True)

    def decode(self, header: FrameHeader, body: bytes) -> Frame:
        if len(body) < self.overhead_bytes or not body.startswith(_MESSAGE):
            raise ZmtpError("a frame is not encrypted")
        try:
            plaintext = self._open(self._session_box, b"CurveZMQMESSAGEC", body[len(_MESSAGE) :])
        except CryptoError:
            raise ZmtpError("a frame cannot be decrypted") from None
        flags = plaintext[0]
        return Frame(plaintext[1:], has_more=bool(flags & _FLAG_MORE), is_control=bool(flags & _FLAG_COMMAND))

    def encode(self, body: bytes, is_control: bool = False) -> bytes:
        flags = _FLAG_COMMAND if is_control else 0
        return pack_frame(_MESSAGE + self._seal(b"CurveZMQMESSAGES", bytes((flags,)) + body))

    def _on_hello(self, body: bytes) -> bytes:
        name, self._peer_session_key, sealed = _HELLO_LAYOUT.unpack(body)
        if name != _HELLO:
            raise ZmtpError("the peer's first frame is not HELLO")
        peer_key = PublicKey(self._peer_session_key)
        hello_box = Box(PrivateKey(self._secret_key), peer_key)
        self._open(hello_box, b"CurveZMQHELLO---", sealed)

        self._own_session_key = PrivateKey.generate()
        self._session_box = Box(self._own_session_key, peer_key)
        self._cookie = secrets.token_bytes(_COOKIE_BYTES)
        nonce = secrets.token_bytes(_RANDOM_NONCE_BYTES)
        plaintext = bytes(self._own_session_key.public_key) + self._cookie
        return _WELCOME + nonce + hello_box.encrypt(plaintext, b"WELCOME-" + nonce).ciphertext

    def _on_initiate(self, body: bytes, expected_cookie: bytes) -> bytes:
        name, cookie = _INITIATE_LAYOUT.unpack_from(body)
        if name != _INITIATE or not hmac.compare_digest(cookie, expected_cookie):
            raise ZmtpError("the peer's second frame is not INITIATE with this connection's cookie")
        plaintext = self._open(self._session_box, b"CurveZMQINITIATE", body[_INITIATE_LAYOUT.size :])

        permanent_key, nonce, ciphertext = _VOUCH_LAYOUT.unpack_from(plaintext)
        vouch = Box(self._own_session_key, PublicKey(permanent_key)).decrypt(ciphertext, b"VOUCH---" + nonce)
        if not vouch.startswith(self._peer_session_key):
            raise ZmtpError("the peer vouches for another session key")
        self.is_ready = True
        return READY + self._seal(b"CurveZMQREADY---", ROUTER_PROPERTIES)

    def _seal(self, nonce_prefix: bytes, plaintext: bytes) -> bytes:
        """Return the next counter, followed by the box."""
        self._own_counter += 1
        counter = self._own_counter.to_bytes(_COUNTER_BYTES)
        return counter + self._session_box.encrypt(plaintext, nonce_prefix + counter).ciphertext

    def _open(self, box: Box, nonce_prefix: bytes, sealed: bytes) -> bytes:
        """Decrypt a counter and a box. The counter must have grown, so that no frame can be replayed."""
        counter = sealed[:_COUNTER_BYTES]
        plaintext = box.decrypt(sealed[_COUNTER_BYTES:], nonce_prefix + counter)
        if int.from_bytes(counter) <= self._peer_counter:
            raise ZmtpError("a frame was replayed")
        self._peer_counter = int.from_bytes(counter)
        return plaintext
