"""The numbers from which a backend chooses a token: a row of (temperature, top_k, top_p, min_p, uniform).

A temperature of 0 takes the first of the highest logits. Otherwise a token's weight is
exp((logit - highest) / temperature). Top-k, then top-p, then min-p each drop the weights below a floor, so ties stay
together; `uniform` then picks among the rest in the order of the vocabulary.

`uniform` comes from a counter-based generator over the seed and the token's position. It has no state, so a sequence
can go on anywhere from its tokens alone.
"""

from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from tokenbus_common.protocol.request import SamplingParams
from tokenbus_worker.backends.batch import Ints

COLDEST = 1e-5  # below this temperature, fp32 leaves a weight to the best token alone


class SamplingTensors:
    def __init__(self, slots: int, vocabulary: int) -> None:
        self._settings = np.zeros((slots, 5), np.float32)
        self._streams = np.zeros(slots, np.uint64)
        self._vocabulary = vocabulary

    def add_sequence(self, slot: int, sampling: SamplingParams) -> None:
        greedy = sampling.temperature < COLDEST or sampling.top_k == 1 or sampling.top_p == 0
        top_k = sampling.top_k if 0 < sampling.top_k < self._vocabulary else 0
        self._settings[slot, :4] = 0 if greedy else sampling.temperature, top_k, sampling.top_p, sampling.min_p
        self._streams[slot] = int.from_bytes(blake2b(str(sampling.seed).encode(), digest_size=8).digest())

    def at(self, slots: Ints, positions: Ints) -> NDArray[np.float32]:
        draws = self._settings[slots]
        if draws[:, 0].any():
            draws[:, 4] = uniform(self._streams[slots], positions)
        return draws


def uniform(streams: NDArray[np.uint64], positions: Ints) -> NDArray[np.float32]:
    """In [0, 1): the output of SplitMix64 at that position of each stream."""
    bits = streams + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray((bits >> 40) * 2.0**-24, np.float32)
