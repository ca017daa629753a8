"""The KV format: a digest of all that decides the bytes of a cached block, apart from its tokens and its adapter."""

import hashlib
from importlib.metadata import distributions

import xxhash

from tokenbus_common.digest import json_digest
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.control import RegisterRank
from tokenbus_worker.startup.origin import ModelOrigin

LIBRARIES = ("transformers", "triton", "pillow")  # that may decide bits, beside those in the numerics id


def kv_format(origin: ModelOrigin, registration: RegisterRank) -> str:
    """The same for all ranks of a group that run on like hardware."""
    model = origin.welcome.model
    rope = (model.rope, model.max_total_tokens if origin.rope_depends_on_length else None)
    weights = (registration.weights_digest, origin.file_hashes, registration.group_settings["--draft-model"])
    libraries = [distribution.version for name in LIBRARIES for distribution in distributions(name=name)]
    code = (registration.numerics_id, libraries, registration.group_settings["--trust-remote-code"])
    return json_digest([weights, rope, code, model.max_image_tokens])


def exact_version(files: ModelFiles) -> str:
    """For a disk, which outlives changes to the files. `weights_digest` reads only samples, and could miss one."""
    if files.commit:
        return files.commit
    paths = [*files.weight_files(), *sorted(files.folder.glob("*.py"))]
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())
    return json_digest(digests)
