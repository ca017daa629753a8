"""The weight cache's files."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tokenbus_worker.weights import cache_entry, cache_folder
from tokenbus_worker.weights.cache_folder import CacheFolder, default_cache_dir

CONTENTS = bytes(range(250)) * 4
ROOM_FOR_TWO = 2500


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(cache_entry, "CHECKSUM_SEGMENT_BYTES", 300)
    monkeypatch.setattr(cache_entry, "READ_PIECE_BYTES", 128)


def write(folder, name="layer"):
    folder.write(name, [memoryview(CONTENTS[:10]), memoryview(CONTENTS[10:])])


def read(folder, name="layer"):
    return folder.read(name, lambda entry: bytes(entry.read(700) + entry.read(300)))


def entries(cache_dir):
    return sorted(f"{path.parent.name}/{path.name}" for path in cache_dir.glob("weights-*/*/*"))


def test_an_entry_comes_back_and_is_private(tmp_path):
    write(CacheFolder(tmp_path, "model", ROOM_FOR_TWO))
    assert read(CacheFolder(tmp_path, "model", ROOM_FOR_TWO, num_threads=3)) == CONTENTS
    assert read(CacheFolder(tmp_path, "other", ROOM_FOR_TWO)) is None
    assert [path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")] == [0, 0, 0]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: bytes(cache_entry.PREAMBLE.size) + CONTENTS[:400],
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: data[:500] + bytes([data[500] ^ 1]) + data[501:],
        lambda data: data.replace(cache_entry.MAGIC, b"tbwc9999"),
    ],
    ids=["empty", "killed in mid-write", "cut", "longer", "flipped bit", "other version"],
)
def test_a_damaged_entry_is_a_miss_and_can_be_written_again(tmp_path, damage):
    folder = CacheFolder(tmp_path, "model", ROOM_FOR_TWO)
    write(folder)
    [path] = tmp_path.rglob("layer")
    path.write_bytes(damage(path.read_bytes()))
    assert read(folder) is None
    write(folder)
    assert read(folder) == CONTENTS


def test_the_least_recently_loaded_model_is_evicted_and_nothing_else(tmp_path):
    (tmp_path / "notes").write_bytes(CONTENTS * 9)
    for seconds, model in enumerate(["first", "second"]):
        write(CacheFolder(tmp_path, model, ROOM_FOR_TWO))
        os.utime(next(tmp_path.rglob(model)), (seconds, seconds))
    CacheFolder(tmp_path, "first", ROOM_FOR_TWO)
    write(CacheFolder(tmp_path, "third", ROOM_FOR_TWO))
    assert entries(tmp_path) == ["first/layer", "third/layer"]
    assert (tmp_path / "notes").exists()


def test_the_number_of_models_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_folder, "MAX_MODELS", 3)
    for model in "abcde":
        write(CacheFolder(tmp_path, model, max_bytes=1 << 20))
    assert len(entries(tmp_path)) == 3


def test_a_model_beyond_the_bound_keeps_its_first_layers(tmp_path):
    folder = CacheFolder(tmp_path, "model", ROOM_FOR_TWO)
    for name in "abcd":
        write(folder, name)
    assert entries(tmp_path) == ["model/a", "model/b"]


def test_a_nearly_full_disk_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1 << 20))
    write(CacheFolder(tmp_path, "model", ROOM_FOR_TWO))
    assert entries(tmp_path) == []


def test_a_nearly_full_disk_evicts_other_models_only_if_that_makes_room(tmp_path, monkeypatch):
    for seconds, model in enumerate(["first", "second"]):
        write(CacheFolder(tmp_path, model, max_bytes=1 << 20))
        os.utime(next(tmp_path.rglob(model)), (seconds, seconds))
    disk = SimpleNamespace(free=cache_folder.MIN_FREE_DISK_BYTES - ROOM_FOR_TWO)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    write(CacheFolder(tmp_path, "third", max_bytes=1 << 20))
    assert entries(tmp_path) == ["first/layer", "second/layer"]
    disk.free = cache_folder.MIN_FREE_DISK_BYTES
    write(CacheFolder(tmp_path, "third", max_bytes=1 << 20))
    assert entries(tmp_path) == ["second/layer", "third/layer"]


def test_a_user_with_no_home_gets_no_folder_named_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(os.path, "expanduser", os.fspath)
    with pytest.raises(OSError, match="no home"):
        CacheFolder(default_cache_dir(), "model", ROOM_FOR_TWO)
    assert list(tmp_path.iterdir()) == []


def test_a_disk_that_fills_in_mid_write_keeps_no_partial_entry(tmp_path, monkeypatch):
    def open_full_disk(descriptor, mode):
        os.close(descriptor)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache_entry, "open", open_full_disk, raising=False)
    write(CacheFolder(tmp_path, "model", ROOM_FOR_TWO))
    assert entries(tmp_path) == []


def test_a_read_only_disk_is_still_read(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EROFS, "Read-only file system")

    write(CacheFolder(tmp_path, "model", ROOM_FOR_TWO))
    with monkeypatch.context() as patch:
        patch.setattr(os, "utime", refuse)
        patch.setattr(os, "open", refuse)
        folder = CacheFolder(tmp_path, "model", ROOM_FOR_TWO)
        write(folder, "other")
    assert read(folder) == CONTENTS
    assert entries(tmp_path) == ["model/layer"]


def test_a_folder_that_others_can_reach_is_refused(tmp_path):
    CacheFolder(tmp_path, "model", ROOM_FOR_TWO)
    [root] = tmp_path.iterdir()
    root.chmod(0o777)
    with pytest.raises(OSError, match="mode 700"):
        CacheFolder(tmp_path, "model", ROOM_FOR_TWO)


def test_concurrent_workers_read_a_whole_entry_or_none(tmp_path):
    def work(model):
        folder = CacheFolder(tmp_path, model, max_bytes=40_000)  # so that the two models evict each other
        results = set()
        for name in [*range(30)] * 2:
            write(folder, str(name))
            results.add(read(folder, str(name)))
        return results

    with ThreadPoolExecutor(4) as pool:
        assert set().union(*pool.map(work, "aabb")) - {None} == {CONTENTS}


def test_the_default_folder_follows_xdg(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/somewhere")
    assert str(default_cache_dir()) == "/somewhere/tokenbus"
