"""Adapts a model's tokenizer for llguidance, so that encoding any text gives tokens that decode to that same text.

llguidance encodes the fixed text of a grammar, and forces those tokens. If they decode to anything else, as an added
token or a normalized character may, the grammar rejects its own tokens in mid-reply. No token changes its id here.
"""

import functools
import json
import re
from collections.abc import Collection

from tokenizers import Tokenizer

from tokenbus_common.json_types import Json
from tokenbus_common.model.vocabulary import decoder_steps

_NONCHARACTER = "\U0010ffff"  # Unicode reserves this code point for internal use, so no real text contains it.


class HiddenTokens:
    """The added tokens that llguidance does not take for text. A grammar allows them only by their ids."""

    def __init__(self, added_tokens: list[Json]) -> None:
        self._ids: dict[str, int] = {token["content"]: token["id"] for token in added_tokens}
        self._special_ids: set[int] = {token["id"] for token in added_tokens if token["special"]}
        # The arguments are the formats' own markers, so that the caches stay small.
        self.split = functools.cache(self._split)
        self.ranges_outside = functools.cache(self._ranges_outside)

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]) -> "HiddenTokens":
        """EOS tokens are left out, since llguidance allows those wherever the grammar may end."""
        tokens = [
            {"id": token_id, **token.__getstate__()} for token_id, token in tokenizer.get_added_tokens_decoder().items()
        ]
        usable = [token for token in tokens if token["id"] < vocab_size and token["id"] not in eos_token_ids]
        return cls([token for token in usable if not _is_plain_text(token)])

    def ids_in(self, marker: str) -> list[int]:
        return [part for part in self.split(marker) if isinstance(part, int)]

    def _split(self, marker: str) -> list[str | int]:
        """The marker as the ids of its hidden tokens, and the texts between them."""
        names = sorted((name for name in self._ids if name in marker), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, names))})", marker) if names else [marker]
        return [self._ids.get(part, part) for part in parts if part]

    def _ranges_outside(self, markers: tuple[str, ...], with_special: bool) -> str:
        """The hidden tokens that are in none of the markers, as llguidance writes ranges of ids: `3-7,9-9`."""
        token_ids = set(self._ids.values()).difference(*map(self.ids_in, markers))
        if not with_special:
            token_ids -= self._special_ids
        starts = sorted(token_id for token_id in token_ids if token_id - 1 not in token_ids)
        ends = sorted(token_id for token_id in token_ids if token_id + 1 not in token_ids)
        return ",".join(f"{start}-{end}" for start, end in zip(starts, ends, strict=True))


def grammar_tokenizer_json(tokenizer: Tokenizer) -> str:
    """Returns the adapted tokenizer in the format of tokenizer.json."""
    config = json.loads(tokenizer.to_str())
    _hide_added_tokens(config)
    config["normalizer"] = _keep_only_replacements(config["normalizer"])
    for step in decoder_steps(tokenizer):
        if step["type"] == "Metaspace":  # llguidance does not know this decoder, and would not read "▁" as a space.
            restore_spaces = {"type": "Replace", "pattern": {"String": step["replacement"]}, "content": " "}
            config["decoder"] = {"type": "Sequence", "decoders": [restore_spaces, {"type": "ByteFallback"}]}
    return json.dumps(config)


def _hide_added_tokens(config: Json) -> None:
    """Renames added tokens, so that their text is encoded with ordinary tokens. A grammar can still name their ids."""
    new_names = {}
    for token in config["added_tokens"]:
        if not _is_plain_text(token):
            new_name = f"<{_NONCHARACTER}{token['id']}>"
            new_names[token["content"]] = new_name
            token.update(content=new_name, special=True, normalized=False)
    _rename_in_vocab(config["model"], new_names)


def _is_plain_text(added_token: Json) -> bool:
    """Whether llguidance takes the token for exactly the text that encodes to it, as with a run of spaces."""
    content = added_token["content"]
    looks_special = content.startswith("<") and content.endswith(">")
    swallows_spaces = added_token["lstrip"] or added_token["rstrip"]
    if added_token["special"] or looks_special or swallows_spaces:
        return False
    # Under a byte-level decoder, a character beyond ASCII stands for one byte and not for itself. A single character
    # stays all the same, since other tokens may be merged from it.
    return bool(content.isascii() or len(content) == 1 or set(content) == {"▁"})


def _rename_in_vocab(model: Json, new_names: dict[str, str]) -> None:
    """An added token keeps its id only if the model's own vocabulary, where that has the token, agrees on the name."""
    vocab = model["vocab"]
    if isinstance(vocab, list):  # A Unigram model lists pairs of a token and its score.
        model["vocab"] = [(new_names.get(token, token), score) for token, score in vocab]
        return
    for old_name in new_names.keys() & vocab.keys():
        vocab[new_names[old_name]] = vocab.pop(old_name)
    if model.get("unk_token") in new_names:
        model["unk_token"] = new_names[model["unk_token"]]
    if "merges" in model:
        model["merges"] = [merge for merge in model["merges"] if new_names.keys().isdisjoint([*merge, "".join(merge)])]


def _keep_only_replacements(normalizer: Json | None) -> Json | None:
    """Drops Unicode normalization and the like. A replacement stays, since it writes spaces as the vocabulary does."""
    if normalizer is None:
        return None
    steps = normalizer.get("normalizers", [normalizer])
    return {"type": "Sequence", "normalizers": [step for step in steps if step["type"] == "Replace"]}
