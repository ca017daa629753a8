"""N-gram lookup in the slot table, against a search in Python."""

import random

import torch

from tokenbus_worker.backends.interface import MAX_NGRAM_SIZE


def expected_draft(context, draft_len):
    for size in range(MAX_NGRAM_SIZE, -1, -1):
        for end in range(len(context) - 1, size - 1, -1):
            if context[end - size : end] == context[len(context) - size :]:
                return (context[end:] * draft_len)[:draft_len]
    raise AssertionError("an n-gram of no tokens matches everywhere")


def test_a_draft_continues_the_longest_and_latest_match(tested):
    rng = random.Random(0)
    distant = list(range(10, 30))
    contexts = [
        [5],
        [0, 0],
        [1, 2, 3, 4],  # no match
        [1, 2, 3, 1, 2],  # a loop
        [1, 2, 7, 2, 8, 1, 2],  # the longer match is the earlier one
        distant + rng.choices(range(3), k=2200) + distant[:9],
        rng.choices(range(3), k=2200),
    ]
    draft_lens = [2, 1, 3, 7, 2, 5, 4]
    table = torch.randint(3, (len(contexts) + 1, 2400), dtype=torch.int32)
    expected = table.clone()
    requests = []
    for index, (context, draft_len) in enumerate(zip(contexts, draft_lens, strict=True)):
        slot = len(contexts) - index
        table[slot, : len(context)] = torch.tensor(context)
        expected[slot, : len(context) + draft_len] = torch.tensor(context + expected_draft(context, draft_len))
        requests.append((slot, len(context), draft_len))

    table = tested.to_device(table)
    requests = tested.to_device(torch.tensor(requests, dtype=torch.int32))
    tested.backend.write_ngram_drafts(table[:, :2304], requests, max_context_len=2235, max_draft_len=7)

    assert torch.equal(table.cpu(), expected)
