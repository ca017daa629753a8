"""A model small enough to simulate, and the reply that it must give to a request.

The KV of a position is one number, a hash of the position's token and of the KV before it. The next token depends on
the KV of every position, so a single wrong value changes the reply.
"""

from dataclasses import dataclass

from tests.model_info import with_adapters

WELCOME = with_adapters(a="a", b="b")
EOS_TOKEN_ID = 0
POISON_TOKEN_ID = 255  # A worker that computes this token crashes.
NUM_SAMPLED_TOKEN_IDS = 97
BASE_MODEL_STATE = -7
TOKEN_BYTES = [b"a", b"b", b" ", b"ab", b"\xc3", b"\xa9", b"\xe2\x82", b"\xac"]  # Some are parts of a character.


@dataclass(frozen=True)
class Reply:
    token_ids: list[int]
    text: str
    finish_reason: str


def token_bytes(token_id):
    return TOKEN_BYTES[token_id % len(TOKEN_BYTES)]


def initial_state(adapter_digest):
    return BASE_MODEL_STATE if adapter_digest is None else int.from_bytes(adapter_digest.encode())


def compute_kv(previous_kv, token_id):
    return hash((previous_kv, token_id))


def sample_token(kv, seed):
    return hash((seed, *kv)) % NUM_SAMPLED_TOKEN_IDS


def expected_reply(request, adapter_digest=None):
    """The reference, which uses no blocks and no incremental decoding."""
    sampling = request.sampling
    kv = []
    state = initial_state(adapter_digest)
    for token_id in request.prompt:
        state = compute_kv(state, token_id)
        kv.append(state)

    token_ids = []
    text = ""
    while len(token_ids) < sampling.max_tokens:
        token_id = sample_token(kv, sampling.seed)
        token_ids.append(token_id)
        if token_id == EOS_TOKEN_ID:
            return Reply(token_ids, text, "stop")
        kv.append(compute_kv(kv[-1], token_id))
        text = b"".join(map(token_bytes, token_ids)).decode(errors="replace")
        stop_offsets = [text.index(stop) for stop in sampling.stop if stop in text]
        if stop_offsets:
            return Reply(token_ids, text[: min(stop_offsets)], "stop")
    return Reply(token_ids, text, "length")
