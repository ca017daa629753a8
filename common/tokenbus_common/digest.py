"""The short hashes by which the services tell whether they have the same model."""

import hashlib
import json

DIGEST_LENGTH = 16  # in hexadecimal digits


def bytes_digest(*parts: bytes) -> str:
    hasher = hashlib.sha256()
    for part in parts:  # They are not joined, since one may be an adapter's weights.
        hasher.update(part)
    return hasher.hexdigest()[:DIGEST_LENGTH]


def json_digest(value: object) -> str:
    return bytes_digest(json.dumps(value, sort_keys=True).encode())
