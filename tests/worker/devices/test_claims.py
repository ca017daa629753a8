"""The lock files by which workers claim GPUs."""

import subprocess
import sys

import pytest

from tokenbus_common.errors import NoRoomError
from tokenbus_worker.devices import claims
from tokenbus_worker.devices.claims import claim


def test_every_claim_takes_another_gpu_until_none_is_left(tmp_path):
    assert claim(tmp_path, ["a", "b"]) == 0
    assert claim(tmp_path, ["b", "c"]) == 0
    assert claim(tmp_path, ["a", "b", "d"]) == 2
    with pytest.raises(NoRoomError, match="more worker processes than GPUs"):
        claim(tmp_path, ["a", "b"])


def test_workers_share_the_least_claimed_gpu_by_their_fractions(tmp_path):
    fractions = {"first": 0.7, "second": 0.4, "third": 0.6, "fourth": 0.3}
    assert [claim(tmp_path, ["a", "b"], fraction, group) for group, fraction in fractions.items()] == [0, 1, 1, 0]
    with pytest.raises(NoRoomError, match="has 1% unclaimed"):
        claim(tmp_path, ["a", "b"], 0.001, "fifth")


def test_two_ranks_of_a_group_never_share(tmp_path):
    assert claim(tmp_path, ["a", "b"], 0.5, "other") == 0
    assert [claim(tmp_path, ["a", "b"], 0.2, "group") for _ in range(2)] == [1, 0]
    with pytest.raises(NoRoomError):
        claim(tmp_path, ["a", "b"], 0.2, "group")


def test_a_claim_ends_with_its_process(tmp_path):
    script = (
        f"import runpy, pathlib; runpy.run_path({claims.__file__!r})['claim'](pathlib.Path({str(tmp_path)!r}), ['a'])"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert claim(tmp_path, ["a"]) == 0
    assert len(list(tmp_path.glob("*.claim"))) == 1
