import random

import pytest
from tokenizers import Tokenizer, decoders, models

from tests.servers import REAL_MODEL
from tokenbus_common.errors import FatalError
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.vocabulary import read_tokenizer
from tokenbus_common.protocol.request import SamplingParams
from tokenbus_detokenizer.incremental_decoder import IncrementalDecoder
from tokenbus_detokenizer.token_bytes import TokenBytes


@pytest.fixture(scope="module")
def tokenizer():
    return read_tokenizer(ModelFiles(REAL_MODEL, None))


def pieces(tokenizer, tokens, delivered=(), **fields):
    text, released = IncrementalDecoder(TokenBytes(tokenizer), SamplingParams(**fields), list(delivered)), []
    for token in tokens:
        released.append(text.add(token))
        if text.stopped:
            break
    return [*released, text.flush()]


def test_any_tokens_spell_what_the_tokenizer_decodes(tokenizer):
    rng = random.Random(0)
    for _ in range(200):
        tokens = rng.choices(range(rng.choice([300, 49152])), k=20)  # the first few hundred are single bytes
        assert "".join(pieces(tokenizer, tokens)) == tokenizer.decode(tokens)
        assert "".join(pieces(tokenizer, tokens, skip_special_tokens=False)) == tokenizer.decode(tokens, False)


def test_a_character_is_released_only_when_it_is_whole(tokenizer):
    *early, last, flushed = pieces(tokenizer, tokenizer.encode("🦀").ids)
    assert (set(early), last, flushed) == ({""}, "🦀", "")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"stop": "e two t"}, ["on", "", "", ""]),
        ({"stop": "two four"}, ["one", " ", "two three", ""]),
        ({"stop": "three four"}, ["one", " two", " ", "three"]),
        ({"stop": ["wo", " t"]}, ["one", "", ""]),
        ({"stop": " t", "min_tokens": 2}, ["one", " two", "", ""]),
    ],
)
def test_stop_strings(tokenizer, fields, expected):
    assert pieces(tokenizer, tokenizer.encode("one two three").ids, **fields) == expected


def test_a_replay_goes_on_exactly_where_the_text_was(tokenizer):
    tokens = tokenizer.encode("a 🦀 sat on a 日本 mat. The end").ids
    whole = pieces(tokenizer, tokens, stop=["sat in", ". The"])
    for cut in range(len(whole) - 1):
        assert pieces(tokenizer, tokens[cut:], tokens[:cut], stop=["sat in", ". The"]) == whole[cut:]


def test_sentencepiece_tokens_keep_their_spaces_and_fall_back_to_bytes():
    tokenizer = Tokenizer(models.BPE({"▁caf": 0, "<0xC3>": 1, "<0xA9>": 2}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    assert pieces(tokenizer, [0, 1, 2, 99]) == [" caf", "", "é", "", ""]


def test_an_unknown_decoder_is_refused_by_name():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.decoder = decoders.WordPiece()
    with pytest.raises(FatalError, match="WordPiece"):
        TokenBytes(tokenizer)
