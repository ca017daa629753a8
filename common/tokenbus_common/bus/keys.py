"""Generating, reading and checking CURVE keys. A key file is one line of Z85."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import zmq
from zmq.auth.thread import ThreadAuthenticator

from tokenbus_common.digest import bytes_digest
from tokenbus_common.errors import FatalError

SECRET_KEY_FILES = ("bus.key", "sdk.key")
SECRET_KEY_MODE = 0o600
ZAP_DOMAIN = "bus"


class KeyPair(NamedTuple):
    public: bytes
    secret: bytes


class KeyCheck:
    """Closes listening sockets to all but the holders of a secret key, if there is one.

    CURVE alone admits anyone who knows the public key.
    """

    def __init__(self, context: "zmq.Context[Any]", key: KeyPair | None, sockets: list[zmq.Socket[bytes]]) -> None:
        self._key = key
        self._authenticator = ThreadAuthenticator(context)
        if key is None:
            return
        self._authenticator.start()
        self._authenticator.configure_curve_callback(ZAP_DOMAIN, self)
        for socket in sockets:
            socket.curve_secretkey = key.secret
            socket.curve_server = True
            socket.zap_domain = ZAP_DOMAIN.encode()

    def callback(self, _domain: str, client_key: bytes) -> bool:
        return self._key is not None and client_key == self._key.public

    def close(self) -> None:
        if self._authenticator.is_alive():
            self._authenticator.stop()


def present_key(socket: zmq.Socket[bytes], key: KeyPair | None) -> None:
    """Make a socket that is about to connect pass a KeyCheck."""
    if key:
        socket.curve_publickey = key.public
        socket.curve_secretkey = key.secret
        socket.curve_serverkey = key.public


def generate_keys(folder: Path) -> list[Path]:
    """Write the key files that the folder lacks, and return their paths."""
    written = []
    sdk_secret_file = folder / "sdk.key"
    sdk_public_file = folder / "sdk.pub"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in SECRET_KEY_FILES:
            path = folder / name
            if not path.exists():
                _write_secret_key(path, secret=zmq.curve_keypair()[1])
                written.append(path)
        if sdk_secret_file in written or not sdk_public_file.exists():
            sdk_public_file.write_bytes(read_key(sdk_secret_file).public + b"\n")
            written.append(sdk_public_file)
    except OSError as error:
        raise FatalError(f"cannot write keys to {folder}: {error.strerror}") from None
    return written


def read_key(file: Path) -> KeyPair:
    """Read a secret key, and derive its public key."""
    try:
        secret = file.read_bytes().strip()
        return KeyPair(public=zmq.curve_public(secret), secret=secret)
    except OSError as error:
        raise FatalError(f"cannot read the key {file}: {error.strerror}") from None
    except (ValueError, zmq.ZMQError):
        raise FatalError(f"{file} is no key from `tokenbus keygen`") from None


def copy_key(key: KeyPair, folder: Path) -> Path:
    """A file in this folder that holds the key. One key always gets the same file."""
    path = folder / f"{bytes_digest(key.public)}.key"
    if not path.exists():
        _write_secret_key(path, key.secret)
    return path


def _write_secret_key(path: Path, secret: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, SECRET_KEY_MODE)
    with open(descriptor, "wb") as file:
        file.write(secret + b"\n")
