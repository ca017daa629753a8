"""Compiles grammars with llguidance, in the same way for the tokenizer's validation and for the worker's decoding."""

import functools

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.vocabulary import read_tokenizer
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.text.grammars.tokenizer import grammar_tokenizer_json

MAX_CACHED_GRAMMARS = 32


class GrammarCompiler:
    """Turns grammars into matchers for one model. The model needs an EOS token: a finished grammar allows no other."""

    def __init__(self, files: ModelFiles, model: ModelInfo) -> None:
        tokenizer = read_tokenizer(files)
        self.eos_token_ids = grammar_eos_token_ids(files, model, tokenizer)
        self.vocab_size = max(model.vocab_size, tokenizer.get_vocab_size())
        self._tokenizer = LLTokenizer(
            grammar_tokenizer_json(tokenizer), n_vocab=self.vocab_size, eos_token=self.eos_token_ids
        )
        self._compile_cached = functools.lru_cache(MAX_CACHED_GRAMMARS)(self.compile)

    def new_matcher(self, grammar: str) -> LLMatcher:
        """A matcher for one sequence, at the start of the grammar. A bad grammar gives a matcher in its error state."""
        return self._compile_cached(grammar).deep_copy()

    def compile(self, grammar: str) -> LLMatcher:
        # llguidance's default limits bound the work of one mask to about 15 ms. Past them, the matcher fails.
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Copies of the matcher inherit the lexer states that the first mask builds.
        return matcher


def grammar_eos_token_ids(files: ModelFiles, model: ModelInfo, tokenizer: Tokenizer) -> list[int]:
    """The tokens that a finished grammar allows: the model's EOS tokens, and the tokenizer's.

    A chat model ends its turn with the tokenizer's EOS token, while config.json may name only the end of a text.
    """
    token_ids = list(model.eos_token_ids)
    eos_token = _read_eos_token(files)
    token_id = None if eos_token is None else tokenizer.token_to_id(eos_token)
    if token_id is not None and token_id < model.vocab_size:
        token_ids.append(token_id)
    return list(dict.fromkeys(token_ids))


def _read_eos_token(files: ModelFiles) -> str | None:
    entry = files.json("tokenizer_config.json").get("eos_token")
    if not entry:
        entry = files.json("special_tokens_map.json").get("eos_token")
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) else None
