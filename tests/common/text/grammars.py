"""A vocabulary of single bytes, with or without tokens for a format's markers, and ways to walk a grammar with it."""

import functools
import re

from llguidance import LLMatcher, LLTokenizer
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tokenbus_common.text.grammars.tokenizer import HiddenTokens, grammar_tokenizer_json
from tokenbus_tokenizer.reply_grammar import reply_grammar

EOS = "<eos>"
OTHER_TOKEN = "<table>"  # Gemma has tokens for HTML tags, which are added but not special.
_MARKER = re.compile(r"<[^<>=]+>|\[/?[A-Z_]+\]")


class Vocabulary:
    def __init__(self, markers):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        self.tokenizer.add_special_tokens([EOS, *dict.fromkeys(_MARKER.findall(" ".join(markers)))])
        self.tokenizer.add_tokens([AddedToken(OTHER_TOKEN, special=False)])
        self.eos = self.tokenizer.token_to_id(EOS)
        self.hidden_tokens = HiddenTokens.of(self.tokenizer, self.tokenizer.get_vocab_size(), [self.eos])
        self._for_llguidance = LLTokenizer(grammar_tokenizer_json(self.tokenizer), eos_token=self.eos)

    def matcher(self, shape):
        matcher = LLMatcher(self._for_llguidance, reply_grammar(shape, self.hidden_tokens), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, matcher, text):
        """Whether each token of the text, and then the end, is in the mask."""
        matcher = matcher.deep_copy()
        for token_id in [*self.tokenizer.encode(text).ids, self.eos]:
            if not matcher.compute_logit_bias()[token_id]:
                return False
            assert matcher.consume_token(token_id), matcher.get_error()
        return True

    def random_reply(self, matcher, rng, start="", endings=()):
        """A model that knows nothing, but tends to close what it has opened. `endings` are markers that it likes."""
        matcher = matcher.deep_copy()
        token_ids = self.tokenizer.encode(start).ids
        assert matcher.consume_tokens(token_ids), matcher.get_error()
        favourites = [self.tokenizer.encode(text).ids for text in (*"\"'}]),\n", EOS, *filter(None, endings))]
        while True:
            assert len(token_ids) < 5000, self.tokenizer.decode(token_ids, skip_special_tokens=False)
            allowed = [token_id for token_id, bias in enumerate(matcher.compute_logit_bias()) if bias]
            assert not matcher.is_error(), matcher.get_error()
            fitting = [ids for ids in favourites if ids[0] in allowed and matcher.validate_tokens(ids) == len(ids)]
            chosen = rng.choice(fitting) if fitting and rng.random() < 0.4 else [rng.choice(allowed)]
            if chosen == [self.eos]:
                return self.tokenizer.decode(token_ids, skip_special_tokens=False)
            assert matcher.consume_tokens(chosen), matcher.get_error()
            token_ids += chosen


@functools.cache
def vocabulary(markers=()):
    return Vocabulary(markers)
