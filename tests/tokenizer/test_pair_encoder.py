"""A reranker's input, against the tokenizers library's own truncation."""

import itertools

import pytest
import transformers

from tokenbus_common.model.files import ModelFiles
from tokenbus_tokenizer.encoder import Encoder
from tokenbus_tokenizer.pair_encoder import PairEncoder

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def pair_encoder():
    return PairEncoder(Encoder(ModelFiles(MODEL, None)))


def test_every_pair_is_cut_as_transformers_cuts_it(pair_encoder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    for query_len, document_len, max_len in itertools.product(range(14), range(14), (12, 13)):
        query = " ".join("abcdefghijklmn"[:query_len])
        document = " ".join("opqrstuvwxyz01"[:document_len])
        expected = tokenizer([query], [document], truncation="longest_first", max_length=max_len)
        pair = pair_encoder.encode(query, document, max_len, max_document_len=None)
        assert pair.token_ids == expected["input_ids"][0]
        assert pair.num_second_segment_tokens == sum(expected["token_type_ids"][0])


def test_two_long_texts_fit_the_shortest_input(pair_encoder):
    assert len(pair_encoder.encode("." * 2000, "." * 2000, max_len=8, max_document_len=None).token_ids) == 8
