"""The parameters from which a backend samples a token: a row of (temperature, top_k, top_p, min_p, uniform).

A temperature of 0 is greedy: it takes the first of the highest logits. Otherwise a token's weight is
exp((logit - max_logit) / temperature). Top-k, then top-p, then min-p drop the weights below a threshold, so tied tokens
stay or go together. `uniform` then picks among the remaining tokens, in the order of the vocabulary.

`uniform` comes from a counter-based generator over the seed and the token's position. The generator has no state, so a
sequence can continue on any worker from its tokens alone.
"""

from hashlib import blake2b
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenbus_common.protocol.request import SamplingParams
from tokenbus_worker.backends.batch import Ints

NUM_COLUMNS = 5
TEMPERATURE_COLUMN = 0
UNIFORM_COLUMN = 4
MIN_TEMPERATURE = 1e-5  # below this, only the best token has a weight in fp32
FLOAT32_SIGNIFICAND_BITS = 24
UNIFORM_STEP = 2.0**-FLOAT32_SIGNIFICAND_BITS  # so `uniform` lies in [0, 1)
UINT64_MASK = (1 << 64) - 1

Uint64 = TypeVar("Uint64", int, NDArray[Any])


class SamplingTensors:
    """The sampling parameters of every slot."""

    def __init__(self, num_slots: int, vocab_size: int) -> None:
        self._params = np.zeros((num_slots, NUM_COLUMNS), np.float32)
        self._seed_hashes = np.zeros(num_slots, np.uint64)
        self._vocab_size = vocab_size

    def add_sequence(self, slot: int, sampling: SamplingParams) -> None:
        is_greedy = sampling.temperature < MIN_TEMPERATURE or sampling.top_k == 1 or sampling.top_p == 0
        temperature = 0 if is_greedy else sampling.temperature
        top_k = sampling.top_k if 0 < sampling.top_k < self._vocab_size else 0
        self._params[slot, :UNIFORM_COLUMN] = (temperature, top_k, sampling.top_p, sampling.min_p)
        self._seed_hashes[slot] = int.from_bytes(blake2b(str(sampling.seed).encode(), digest_size=8).digest())

    def gather(self, slots: Ints, positions: Ints) -> NDArray[np.float32]:
        """The rows for `Backend.sample`, for the tokens at these positions of these slots."""
        params = self._params[slots]
        if params[:, TEMPERATURE_COLUMN].any():
            params[:, UNIFORM_COLUMN] = self.uniforms(slots, positions)
        return params

    def uniforms(self, slots: Ints, positions: Ints) -> NDArray[np.float32]:
        """The `uniform` of every position. `slots` is broadcast to the shape of `positions`."""
        bits = _random_bits(self._seed_hashes[slots], positions.astype(np.uint64))
        return np.asarray(bits * UNIFORM_STEP, np.float32)

    def uniform(self, slot: int, position: int) -> float:
        """One row's `uniform`, which is quicker than `gather` for a few rows."""
        return _random_bits(self._seed_hashes.item(slot), position) * UNIFORM_STEP


def _random_bits(seed: Uint64, position: Uint64) -> Uint64:
    """The top bits of SplitMix64's output at this position, for one seed or for an array of them."""
    bits = (seed + position * 0x9E3779B97F4A7C15) & UINT64_MASK
    bits = ((bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9) & UINT64_MASK
    bits = ((bits ^ (bits >> 27)) * 0x94D049BB133111EB) & UINT64_MASK
    top_bits: Uint64 = bits >> (64 - FLOAT32_SIGNIFICAND_BITS)
    return top_bits
