"""Capturing kernel calls in a graph, and replaying them."""

import torch

from tests.worker.backends.ops.harness import randn
from tokenbus_worker.backends.interface import NormParams


def test_a_replay_gives_the_bits_of_a_direct_call_on_the_current_input(tested):
    backend = tested.backend
    x = randn(3, 40)
    norm_params = NormParams(weight=randn(40), epsilon=1e-5)
    matrix = backend.pack_matrix(randn(70, 40), randn(70))

    def forward():
        return backend.linear(backend.norm(x, None, norm_params), matrix)

    replay = backend.capture(forward)
    for _ in range(2):
        x.copy_(randn(3, 40))
        assert torch.equal(replay(), forward())
