"""What the profile run covers."""

from tests.worker.workers import start_new_worker
from tokenbus_common.protocol.request import MAX_TOP_LOGPROBS
from tokenbus_worker.batching.graphs import GraphRunner
from tokenbus_worker.devices.cpu import CpuDevice
from tokenbus_worker.sampling.logprobs import PendingLogprobs
from tokenbus_worker.sampling.processors.penalties import PenaltiesProcessor


def test_the_profile_has_graphs_logprobs_and_penalties_on_the_longest_context(tiny_model, monkeypatch):
    calls = {}

    def record(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.setdefault(owner, []).append(args[1:]) or method(*args))

    def room(self, largest_step=None):
        if largest_step:
            calls.clear()
            largest_step()
            profiled.update({owner: list(arguments) for owner, arguments in calls.items()})
        return 1 << 30

    profiled = {}
    record(GraphRunner, "capture")
    record(PendingLogprobs, "__init__")
    record(PenaltiesProcessor, "apply")
    monkeypatch.setattr(CpuDevice, "room", room)
    capacity = start_new_worker(tiny_model, cuda_graphs="3").capacity

    assert [sizes.decode for (sizes,) in profiled[GraphRunner]] == [[3]]
    assert [MAX_TOP_LOGPROBS] * capacity.max_batch_size in [num_top for _, _, num_top, _ in profiled[PendingLogprobs]]
    assert max(len(logprobs) for logprobs, *_ in profiled[PendingLogprobs]) == 128  # a chunk of prompt logprobs
    _, rows, token_ids = profiled[PenaltiesProcessor][-1]
    assert len(rows) == capacity.max_batch_size
    assert rows[0].position == token_ids.shape[1] - 1
