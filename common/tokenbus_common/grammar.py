"""llguidance as the tokenizer, which vets a grammar, and the worker, which follows it, must both set it up."""

import functools

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import decoders

from tokenbus_common.model_files import ModelCard, ModelFiles
from tokenbus_common.vocabulary import decoder_steps, read_tokenizer

CACHED_GRAMMARS = 32


class Matchers:
    def __init__(self, files: ModelFiles, model: ModelCard) -> None:
        """The model must have an end token: a finished grammar allows nothing else."""
        tokenizer = read_tokenizer(files)
        for step in decoder_steps(tokenizer):
            if step["type"] == "Metaspace":  # llguidance would take its mark for a character, and not for a space
                spaces = decoders.Replace(step["replacement"], " ")
                tokenizer.decoder = decoders.Sequence([spaces, decoders.ByteFallback(), decoders.Fuse()])
        size = max(model.vocabulary, tokenizer.get_vocab_size())
        self._tokenizer = LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=model.end_tokens)
        self._compiled = functools.lru_cache(CACHED_GRAMMARS)(self.compile)

    def start(self, grammar: str) -> LLMatcher:
        return self._compiled(grammar).deep_copy()

    def compile(self, grammar: str) -> LLMatcher:
        """llguidance's default limits bound the work of one step to about 15 ms; past them the matcher fails."""
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # its copies inherit what this builds
        return matcher
