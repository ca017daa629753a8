"""Masking logits, and sampling tokens from them."""

import itertools

import numpy as np
import torch

LARGEST_UNIFORM = 1 - 2**-24


def sampling_row(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, uniform=0.0):
    return temperature, top_k, top_p, min_p, uniform


def sample(on, logits, sampling_rows):
    return on.backend.sample(on.to_device(logits), on.to_device(torch.tensor(sampling_rows))).tolist()


def test_a_bitmask_leaves_only_the_allowed_tokens_in_its_rows(tested):
    vocab_size = 1001
    masked_rows = [2, 0]
    is_allowed = np.random.default_rng(0).random((len(masked_rows), 1024)) < 0.5
    bitmask = torch.from_numpy(np.packbits(is_allowed, axis=1, bitorder="little"))
    expected = torch.randn(3, vocab_size)
    logits = tested.to_device(expected)

    tested.backend.apply_token_bitmask(logits, tested.to_device(torch.tensor(masked_rows)), tested.to_device(bitmask))

    for row, row_is_allowed in zip(masked_rows, is_allowed, strict=True):
        expected[row, ~row_is_allowed[:vocab_size]] = -torch.inf
    assert torch.equal(logits.cpu(), expected)


def test_sampling_chooses_the_same_tokens_as_the_reference(tested, reference):
    settings = [
        {"temperature": 0},
        {},
        {"temperature": 0.7, "top_k": 40},
        {"top_p": 0.8},
        {"temperature": 1.5, "min_p": 0.05},
        {"temperature": 0.9, "top_k": 300, "top_p": 0.6, "min_p": 0.01},
    ]
    uniforms = (0, 0.77) if tested.is_interpreted else (0, 0.31, 0.77)
    rows = [sampling_row(**setting, uniform=uniform) for setting, uniform in itertools.product(settings, uniforms)]
    logits = torch.randn(len(rows), 9001) * 4
    logits[:, ::7] = -torch.inf
    logits[0, [8500, 20]] = 30  # greedy sampling takes the first of a tie
    assert sample(tested, logits, rows) == sample(reference, logits, rows)


def test_the_largest_random_number_chooses_the_last_kept_token(tested):
    logits = torch.randn(8, 1000, generator=torch.Generator().manual_seed(0))
    rows = [sampling_row(top_k=3, uniform=LARGEST_UNIFORM)] * len(logits)
    last_kept_tokens = logits.topk(3).indices.amax(dim=1)
    assert sample(tested, logits, rows) == last_kept_tokens.tolist()


def test_nan_logits_still_give_a_token_of_the_vocabulary(tested):
    vocab_size = 1000
    logits = torch.full((2, vocab_size), torch.nan)
    rows = [sampling_row(temperature=0), sampling_row(top_k=5, top_p=0.5, uniform=0.5)]
    assert all(0 <= token_id < vocab_size for token_id in sample(tested, logits, rows))
