"""Returning freed memory to the operating system while weights load."""

from types import SimpleNamespace

from tests.worker.weights.helpers import save_checkpoint, seeded_randn
from tokenbus_worker.weights import malloc_trim


def test_the_heap_is_trimmed_by_bytes_read_and_not_after_every_tensor(tmp_path, monkeypatch):
    weight = seeded_randn(8, 8)
    trim_calls = []
    fake_libc = SimpleNamespace(malloc_trim=trim_calls.append)
    monkeypatch.setattr(malloc_trim, "TRIM_INTERVAL_BYTES", 2 * weight.nbytes)
    monkeypatch.setattr(malloc_trim.ctypes, "CDLL", lambda _: fake_libc)

    checkpoint = save_checkpoint(tmp_path, {"a.weight": weight})
    for _ in range(5):
        checkpoint.tensor("a.weight", (8, 8))
    assert len(trim_calls) == 2
