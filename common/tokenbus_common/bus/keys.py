"""CURVE keys: making them and reading them. A key file is one line of Z85."""

import os
from pathlib import Path

import zmq

from tokenbus_common.errors import FatalError


def generate_keys(folder: Path) -> list[Path]:
    """Write the key files that the folder lacks, and return them."""
    written = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("bus.key", "sdk.key"):
            if not (folder / name).exists():
                with open(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    file.write(zmq.curve_keypair()[1] + b"\n")
                written.append(folder / name)
        if folder / "sdk.key" in written or not (folder / "sdk.pub").exists():
            (folder / "sdk.pub").write_bytes(read_key(folder / "sdk.key")[0] + b"\n")
            written.append(folder / "sdk.pub")
    except OSError as error:
        raise FatalError(f"cannot write keys to {folder}: {error.strerror}") from None
    return written


def read_key(file: Path) -> tuple[bytes, bytes]:
    """The public key and the secret key."""
    try:
        secret = file.read_bytes().strip()
        return zmq.curve_public(secret), secret
    except OSError as error:
        raise FatalError(f"cannot read the key {file}: {error.strerror}") from None
    except (ValueError, zmq.ZMQError):
        raise FatalError(f"{file} is no key from `tokenbus keygen`") from None
