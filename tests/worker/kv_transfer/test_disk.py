"""The disk cache's file, its writer, and which group gets which folder."""

import errno
import os
import random
import struct
from contextlib import ExitStack

import pytest
import xxhash

from tests.worker.kv_transfer.stores import HASHES, NUM_BLOCKS, Store
from tokenbus_common.disk_cache import model_folder
from tokenbus_worker.kv_transfer.disk_claim import Owner, claim_folder, remove_free_folders
from tokenbus_worker.kv_transfer.disk_file import DiskFile, DiskLayout
from tokenbus_worker.kv_transfer.disk_writer import DiskWriter
from tokenbus_worker.kv_transfer.mirror import CachedBlock

ALL = list(range(NUM_BLOCKS))
MAX_BYTES = 12_100_000


def open_store(path, max_bytes=MAX_BYTES, **identity):
    store = Store(**identity)
    store.disk = DiskFile(path, DiskLayout.plan(store.kv_format, store.block_bytes, max_bytes))
    for kind, block, block_hash in store.disk.read_index():
        store.mirror.add(CachedBlock(kind, "disk", block, block_hash, is_written=True))
    return store


def write_all(store):
    store.announce(dict(enumerate(HASHES)))
    writer = DiskWriter(store, store.disk, on_reset=lambda: None)
    writer.add(store.announce(dict(enumerate(HASHES)), tier="disk"), epoch=0)
    assert writer.flush(timeout=60)
    return writer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rank-0.kv"


@pytest.fixture
def source(path):
    store = open_store(path)
    store.writer = write_all(store)
    return store


def test_the_blocks_outlive_their_writer_in_a_private_file_within_its_size(path, source):
    target = open_store(path)
    assert target.fetch().missing == {"full": []}
    assert target.copied_from(source) == ALL
    assert path.stat().st_size <= MAX_BYTES
    assert path.stat().st_mode & 0o077 == 0


def test_the_file_has_the_layout_of_format_version_1(path, source):
    data = path.read_bytes()
    assert struct.unpack_from("<12sI", data) == (b"tokenbus kv\n", 1)
    assert struct.unpack_from("<QQ", data, 32) == (0, xxhash.xxh3_64_intdigest(data[:40]))
    assert struct.unpack_from("<20sQ", data, 4096 + 36) == (HASHES[1], 2)
    assert data[8192 + 1_000_013 :][:1_000_013] == source.block(1).numpy().tobytes()


@pytest.mark.parametrize("other", [{"kv_format": "other"}, {"rank": 1}, {"max_bytes": 2 * MAX_BYTES}])
def test_a_file_of_another_format_rank_or_size_is_made_anew(path, source, other):
    assert open_store(path, **other).fetch().missing == {"full": HASHES}
    assert path.stat().st_size < 4096


@pytest.mark.parametrize("seed", range(12))
def test_a_damaged_or_cut_file_never_gives_a_wrong_block(path, source, seed):
    rng = random.Random(seed)
    data = bytearray(path.read_bytes())
    start, end = [(0, 48), (4096, 4096 + 36 * NUM_BLOCKS), (8192, len(data))][seed % 3]
    position = rng.randrange(start, end)
    data[position] ^= 0xFF
    path.write_bytes(data[:position] if seed % 2 else data)
    target = open_store(path)
    missing = target.fetch().missing["full"]
    assert target.copied_from(source) == [index for index in ALL if HASHES[index] not in missing]
    assert missing or start == 4096  # The order of writing has no checksum, and needs none.


def test_a_block_is_not_served_for_the_hash_that_was_meant_to_replace_it(path, source):
    target = open_store(path)
    target.announce({0: HASHES[1], 1: HASHES[0]}, tier="disk")
    assert target.fetch().missing == {"full": HASHES[:2]}


def test_a_full_disk_only_loses_blocks(path, monkeypatch):
    source = open_store(path)

    def write_until_full(descriptor, data, offset, pwrite=os.pwrite):
        if offset > 5_000_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", write_until_full)
    write_all(source)
    target = open_store(path)
    assert target.fetch().missing == {"full": HASHES[5:]}
    assert target.copied_from(source) == ALL[:5]


def test_a_reset_gives_the_space_back_and_is_remembered(path, source):
    source.writer.add([], epoch=7)
    assert source.writer.flush(timeout=60)
    assert path.stat().st_size < 4096
    assert open_store(path).disk.epoch == 7


def test_windows_get_a_quarter_and_a_model_with_nothing_else_gets_nearly_all():
    def num_blocks(full):
        return DiskLayout.plan("", {"full": full, "window": 1 << 20}, max_bytes=101 << 20).num_blocks

    assert num_blocks(full=1 << 20) == {"full": 75, "window": 25}
    assert num_blocks(full=0)["window"] == 99
    assert num_blocks(full=0)["full"] > 10_000


def claim(folder, locks, group, generation="first", contents="same"):
    claimed = claim_folder(folder, Owner(group=group, generation=generation, contents=contents), locks)
    return claimed and claimed.name


def test_the_ranks_of_a_group_share_a_folder_and_a_later_group_takes_it_over(tmp_path):
    with ExitStack() as locks:
        with ExitStack() as first_locks:
            assert claim(tmp_path, first_locks, "a") == "group-0"
            assert claim(tmp_path, locks, "b") == "group-1"
            assert claim(tmp_path, first_locks, "a") == "group-0"
        assert claim(tmp_path, locks, "b") == "group-1"
        assert claim(tmp_path, locks, "c") == "group-0"


def test_a_new_generation_waits_for_the_old_ones_folder(tmp_path):
    with ExitStack() as locks:
        with ExitStack() as old_locks:
            claim(tmp_path, old_locks, "a")
            assert claim(tmp_path, locks, "b", generation="second") is None
        assert claim(tmp_path, locks, "b", generation="second") == "group-0"


def test_folders_of_other_contents_are_removed_once_they_are_free(tmp_path):
    with ExitStack() as locks:
        for group in "ab":
            (tmp_path / claim(tmp_path, locks, group) / "rank-0.kv").touch()
    with ExitStack() as locks:
        claim(tmp_path, locks, "c", contents="other")
    assert [path.name for path in tmp_path.glob("*/*")] == ["owner.json"]


def test_a_reset_removes_the_folders_of_workers_that_are_gone(tmp_path):
    with ExitStack() as locks:
        with ExitStack() as ended:
            claim(tmp_path, ended, "a")
            claim(tmp_path, locks, "b")
        remove_free_folders(tmp_path)
    assert [path.name for path in tmp_path.glob("group-*")] == ["group-1"]


def test_a_link_in_place_of_the_models_folder_is_refused(tmp_path):
    folder = model_folder(tmp_path, "model")
    folder.rename(tmp_path / "elsewhere")
    folder.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(PermissionError, match="is a link"):
        model_folder(tmp_path, "model")


def test_a_file_whose_header_cannot_be_written_is_closed(path, monkeypatch):
    """A worker tries again every second while the disk is full, and must not run out of descriptors."""
    descriptors = []

    def refuse(descriptor, data, offset):
        descriptors.append(descriptor)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", refuse)
    with pytest.raises(OSError, match="No space"):
        open_store(path)
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptors[0])
