"""Reading a model's tokenizer.json, or standing in for it beside random weights."""

import json
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tokenbus_common.errors import FatalError
from tokenbus_common.model.files import ModelFiles

STAND_IN_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"


def has_tokenizer(files: ModelFiles) -> bool:
    return (files.folder / "tokenizer.json").exists()


def read_tokenizer(files: ModelFiles) -> Tokenizer:
    if not has_tokenizer(files):
        return _stand_in(files.config()["vocab_size"])
    try:
        return Tokenizer.from_file(str(files.folder / "tokenizer.json"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise FatalError(f"cannot read the tokenizer.json of {files.source}: {error}") from None


def decoder_steps(tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """As tokenizer.json describes them."""
    decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {"type": "none"}
    return list(decoder.get("decoders", [decoder]))


def _stand_in(size: int) -> Tokenizer:
    """A token for each byte; the others spell their own number."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"<{token}>" for token in range(256, size)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
