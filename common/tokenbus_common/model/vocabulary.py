"""Reading a model's tokenizer, or making a stand-in for random weights that come with none."""

import json
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tokenbus_common.model.files import ModelFiles

STAND_IN_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"


def read_tokenizer(files: ModelFiles) -> Tokenizer:
    return files.tokenizer() if files.has_tokenizer() else _stand_in_tokenizer(files.config()["vocab_size"])


def decoder_steps(tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """The steps of the tokenizer's decoder, each as tokenizer.json describes it."""
    if not tokenizer.decoder:
        return [{"type": "none"}]
    decoder = json.loads(tokenizer.decoder.__getstate__())
    return list(decoder.get("decoders", [decoder]))


def _stand_in_tokenizer(vocab_size: int) -> Tokenizer:
    """The first 256 tokens are the bytes. Every other token decodes to its own id, such as <300>."""
    byte_tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    other_tokens = [f"<{token_id}>" for token_id in range(len(byte_tokens), vocab_size)]
    vocab = {token: token_id for token_id, token in enumerate(byte_tokens + other_tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
