"""Tokenizers from GGUF files, against a published tokenizer.json and against SentencePiece's rule."""

import itertools
import json
import random
from dataclasses import replace

import pytest
import transformers
from gguf import TokenType

from tests.gguf_files import convert
from tests.servers import REAL_MODEL
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.info import read_model_info
from tokenbus_common.model.opening import open_model_files
from tokenbus_common.model.vocabulary import read_tokenizer
from tokenbus_common.settings import ModelSettings
from tokenbus_detokenizer.token_bytes import TokenBytes
from tokenbus_tokenizer.encoder import Encoder

TEXTS = ["Tromsø 12345  😀\n\tok", " I'M sure it's  fine…\r\n\r\n", "<|im_start|>a<|im_end|> 日本語", ""]


@pytest.fixture
def files_with(tiny_model, tmp_path):
    def write(templates, **settings):
        contents = convert(tiny_model)
        metadata = contents.metadata | templates | {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
        return open_model_files(str(replace(contents, metadata=metadata).write(tmp_path / "model.gguf")), None)

    return write


def test_byte_level_bpe_matches_the_published_tokenizer(files_with):
    folder = ModelFiles(REAL_MODEL, None).folder
    published = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = published.convert_ids_to_tokens(range(len(published)))
    types = [TokenType.CONTROL if each in published.added_tokens_decoder else 1 for each in range(len(tokens))]
    merges = json.loads(published.backend_tokenizer.to_str())["model"]["merges"]
    files = files_with(
        {"tokenizer.chat_template": published.chat_template},
        pre="smollm",
        tokens=[*tokens, "[PAD]"],
        token_type=[*map(int, types), int(TokenType.UNUSED)],
        merges=[" ".join(merge) for merge in merges],
        bos_token_id=1,
        eos_token_id=2,
    )
    encoder = Encoder(files)
    for text in TEXTS:
        assert encoder.encode(text, add_special_tokens=True) == published.encode(text)
    chat = [{"role": "user", "content": TEXTS[0]}]
    assert encoder.tokenizer.apply_chat_template(chat) == published.apply_chat_template(chat)
    assert read_model_info(files, "model", ModelSettings()).eos_token_ids == [2, 0]  # The second is <|endoftext|>.
    assert TokenBytes(read_tokenizer(files))[len(tokens)] == b""


def sentencepiece_pieces(text, scores):
    """Joins the neighbours that make the best token, the leftmost first, for as long as any make one."""
    pieces = list(text)
    while joins := [
        (-scores[a + b], index) for index, (a, b) in enumerate(itertools.pairwise(pieces)) if a + b in scores
    ]:
        _, index = min(joins)
        pieces[index : index + 2] = [pieces[index] + pieces[index + 1]]
    return pieces


@pytest.mark.parametrize("add_space_prefix", [None, False])
def test_sentencepiece_joins_by_score_and_falls_back_to_bytes(files_with, add_space_prefix):
    generator = random.Random(0)
    words = ["".join(letters) for size in (2, 3, 4) for letters in itertools.product("▁abcd", repeat=size)]
    words = [word for word in words if len(set(word)) == len(word)]
    scores = {word: -float(rank) for rank, word in enumerate([*generator.sample(words, 60), *"▁abcd"])}
    markers = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    markers |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    markers |= {"<end_of_turn>": TokenType.USER_DEFINED, "<think>": TokenType.USER_DEFINED}
    ordinary = sorted(scores)
    files = files_with(
        {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "{{ eos_token }}"},
        model="llama",
        tokens=[*markers, *ordinary],
        token_type=[*map(int, markers.values()), *[1] * len(ordinary)],
        scores=[0.0] * len(markers) + [scores[token] for token in ordinary],
        bos_token_id=1,
        eos_token_id=2,
        add_space_prefix=add_space_prefix,
    )
    encoder = Encoder(files)
    prefix = "▁" if add_space_prefix is None else ""
    for _ in range(50):
        text = "".join(generator.choices(" abcd", k=30))
        token_ids = encoder.encode(text, add_special_tokens=True)
        expected = sentencepiece_pieces(prefix + text.replace(" ", "▁"), scores)
        assert encoder.tokenizer.convert_ids_to_tokens(token_ids) == ["<s>", *expected]
        assert encoder.decode(token_ids[1:]) == text

    assert encoder.backend.encode("é<think>").tokens[-3:] == ["<0xC3>", "<0xA9>", "<think>"]
    assert read_model_info(files, "model", ModelSettings()).eos_token_ids == [2, 259]
    assert TokenBytes(read_tokenizer(files)).special == {0, 1, 2, 259}
    assert encoder.tokenizer.apply_chat_template([{}], chat_template="tool_use", tokenize=False) == "</s>"
