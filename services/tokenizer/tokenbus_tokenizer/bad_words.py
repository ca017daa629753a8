"""Turns a request's `bad_words` into the runs of tokens that a worker bans."""

from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.request import MAX_BAD_WORD_TOKENS
from tokenbus_tokenizer.encoder import Encoder


def encode_bad_words(bad_words: list[str], encoder: Encoder, vocab_size: int) -> list[list[int]]:
    runs: set[tuple[int, ...]] = set()
    for index, word in enumerate(bad_words):
        for token_ids in _encodings(word.lstrip(" ") or word, encoder):
            if len(token_ids) > MAX_BAD_WORD_TOKENS:
                raise RequestError(
                    f"bad_words.{index}: it has {len(token_ids)} tokens; the limit is {MAX_BAD_WORD_TOKENS}"
                )
            # A tokenizer may know tokens that the model cannot give.
            if token_ids and max(token_ids) < vocab_size:
                runs.add(tuple(token_ids))
    return [list(run) for run in sorted(runs)]


def _encodings(word: str, encoder: Encoder) -> list[list[int]]:
    """The word's tokens at the start of a text, after a space, and after a line break.

    The first and the last differ where the tokenizer puts a space ahead of every text, as SentencePiece does.
    """
    texts = [word, f" {word}", f"\n{word}", "\n"]
    alone, after_space, with_line_break, line_break = (encoder.encode(text, add_special_tokens=False) for text in texts)
    if with_line_break[: len(line_break)] != line_break:  # The line break has merged with the word.
        return [alone, after_space]
    return [alone, after_space, with_line_break[len(line_break) :]]
