"""The lock files by which workers claim GPUs."""

import pytest

from tokenbus_common.errors import FatalError
from tokenbus_worker.devices.claims import claim


def test_every_claim_takes_another_gpu_until_none_is_left(tmp_path):
    assert claim(tmp_path, ["a", "b"]) == 0
    assert claim(tmp_path, ["b", "c"]) == 0
    assert claim(tmp_path, ["a", "b", "d"]) == 2
    with pytest.raises(FatalError, match="more worker processes than GPUs"):
        claim(tmp_path, ["a", "b"])
