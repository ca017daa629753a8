import random

import pytest
from tokenizers import Tokenizer, decoders, models

from tests.servers import REAL_MODEL
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.vocabulary import read_tokenizer
from tokenbus_common.protocol.request import SamplingParams
from tokenbus_detokenizer.incremental_decoder import IncrementalDecoder
from tokenbus_detokenizer.token_bytes import TokenBytes


@pytest.fixture(scope="module")
def tokenizer():
    return read_tokenizer(ModelFiles(REAL_MODEL, None))


def decode_chunks(tokenizer, token_ids, delivered_token_ids=(), **sampling):
    """The text that each token releases, and then the text that the final flush releases."""
    decoder = IncrementalDecoder(TokenBytes(tokenizer), SamplingParams(**sampling), list(delivered_token_ids))
    chunks = []
    for token_id in token_ids:
        chunks.append(decoder.add(token_id))
        if decoder.stop_string:
            break
    return [*chunks, decoder.flush()]


@pytest.mark.parametrize("skip_special_tokens", [True, False])
def test_random_tokens_decode_as_in_the_tokenizer(tokenizer, skip_special_tokens):
    rng = random.Random(0)
    for _ in range(200):
        num_candidates = rng.choice([300, tokenizer.get_vocab_size()])  # The first few hundred are single bytes.
        token_ids = rng.choices(range(num_candidates), k=20)
        chunks = decode_chunks(tokenizer, token_ids, skip_special_tokens=skip_special_tokens)
        assert "".join(chunks) == tokenizer.decode(token_ids, skip_special_tokens)


def test_a_character_is_released_only_when_it_is_complete(tokenizer):
    *earlier, last, flushed = decode_chunks(tokenizer, tokenizer.encode("🦀").ids)
    assert set(earlier) == {""}
    assert last == "🦀"
    assert flushed == ""


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({"stop": "e two t"}, ["on", "", "", ""]),
        ({"stop": "two four"}, ["one", " ", "two three", ""]),
        ({"stop": "three four"}, ["one", " two", " ", "three"]),
        ({"stop": ["wo", " t"]}, ["one", "", ""]),
        ({"stop": " t", "min_tokens": 2}, ["one", " two", "", ""]),
    ],
)
def test_text_is_held_back_while_it_may_begin_a_stop_string(tokenizer, sampling, expected):
    assert decode_chunks(tokenizer, tokenizer.encode("one two three").ids, **sampling) == expected


def test_the_stop_string_that_starts_earliest_is_reported(tokenizer):
    decoder = IncrementalDecoder(TokenBytes(tokenizer), SamplingParams(stop=["wo", "e t", "three"]), [])
    assert [decoder.add(token_id) for token_id in tokenizer.encode("one two").ids] == ["on", ""]
    assert decoder.stop_string == "e t"


def test_a_replay_goes_on_exactly_where_the_text_ended(tokenizer):
    token_ids = tokenizer.encode("a 🦀 sat on a 日本 mat. The end").ids
    stop = ["sat in", ". The"]
    chunks = decode_chunks(tokenizer, token_ids, stop=stop)
    for num_delivered in range(len(chunks) - 1):
        resumed = decode_chunks(tokenizer, token_ids[num_delivered:], token_ids[:num_delivered], stop=stop)
        assert resumed == chunks[num_delivered:]


def test_sentencepiece_tokens_keep_their_spaces_and_fall_back_to_bytes():
    tokenizer = Tokenizer(models.BPE({"▁caf": 0, "<0xC3>": 1, "<0xA9>": 2}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    assert decode_chunks(tokenizer, [0, 1, 2, 99]) == [" caf", "", "é", "", ""]
