"""Drafting by n-gram lookup: propose what followed the sequence's last few tokens when they last occurred."""

from itertools import cycle, islice

from tokenbus_worker.runner.spec_decode.drafter import DraftRequest, split_token_budget

# The longest n-gram is tried first, and a longer match is trusted with a longer draft.
MAX_DRAFT_LEN_BY_NGRAM_SIZE = {8: 16, 4: 4, 3: 2}


def propose_ngram(requests: list[DraftRequest], token_budget: int) -> list[list[int]]:
    drafts = [_find_continuation(request.context, request.max_tokens) for request in requests]
    draft_lens = split_token_budget([len(draft) for draft in drafts], token_budget)
    return [draft[:draft_len] for draft, draft_len in zip(drafts, draft_lens, strict=True)]


def _find_continuation(context: str, max_tokens: int) -> list[int]:
    for ngram_size, max_draft_len in MAX_DRAFT_LEN_BY_NGRAM_SIZE.items():
        match_start = context.rfind(context[-ngram_size:], 0, -1)
        if match_start < 0:
            continue
        match_end = match_start + ngram_size
        continuation = context[match_end : match_end + max_tokens]
        # A continuation that the end of the context cuts short means that the text is looping, so repeat it.
        draft = islice(cycle(continuation), min(max_tokens, max_draft_len))
        return list(map(ord, draft))
    return []
