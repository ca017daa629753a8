"""llguidance as the tokenizer, which vets a grammar, and the worker, which follows it, must both set it up."""

import functools

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer, decoders

from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.info import ModelInfo
from tokenbus_common.model.vocabulary import decoder_steps, read_tokenizer

CACHED_GRAMMARS = 32


class GrammarCompiler:
    def __init__(self, files: ModelFiles, model: ModelInfo) -> None:
        """The model must have an end token: a finished grammar allows nothing else."""
        tokenizer = read_tokenizer(files)
        for step in decoder_steps(tokenizer):
            if step["type"] == "Metaspace":  # llguidance would take its mark for a character, and not for a space
                spaces = decoders.Replace(step["replacement"], " ")
                tokenizer.decoder = decoders.Sequence([spaces, decoders.ByteFallback(), decoders.Fuse()])
        size = max(model.vocab_size, tokenizer.get_vocab_size())
        own = [token for token in _tokenizers_end(files, tokenizer) if token < model.vocab_size]
        self.eos_token_ids = list(dict.fromkeys([*model.eos_token_ids, *own]))
        self._tokenizer = LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=self.eos_token_ids)
        self._compiled = functools.lru_cache(CACHED_GRAMMARS)(self.compile)

    def new_matcher(self, grammar: str) -> LLMatcher:
        return self._compiled(grammar).deep_copy()

    def compile(self, grammar: str) -> LLMatcher:
        """llguidance's default limits bound the work of one step to about 15 ms; past them the matcher fails."""
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # its copies inherit what this builds
        return matcher


def _tokenizers_end(files: ModelFiles, tokenizer: Tokenizer) -> list[int]:
    """A chat model ends its turn with it, though its config.json may name only the end of a text."""
    end = files.json("tokenizer_config.json").get("eos_token") or files.json("special_tokens_map.json").get("eos_token")
    text = end.get("content") if isinstance(end, dict) else end
    token = tokenizer.token_to_id(text) if isinstance(text, str) else None
    return [] if token is None else [token]
