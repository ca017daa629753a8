"""The short hashes by which the services tell whether they have the same model."""

import hashlib
import json

DIGEST_LENGTH = 16  # in hexadecimal digits


def bytes_digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:DIGEST_LENGTH]


def json_digest(value: object) -> str:
    return bytes_digest(json.dumps(value, sort_keys=True).encode())
