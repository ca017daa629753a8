"""Encodes text to token ids and back, exactly as the model's tokenizer does in transformers."""

from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tokenbus_common.errors import FatalError
from tokenbus_common.images.config import PROCESSOR_CHAT_TEMPLATE
from tokenbus_common.model.embedding_config import TRANSFORMER_CONFIG
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.vocabulary import STAND_IN_TEMPLATE, read_tokenizer


class Encoder:
    """`tokenizer` is the object from transformers, and `backend` is the Rust tokenizer inside it."""

    def __init__(self, files: ModelFiles, trust_remote_code: bool = False) -> None:
        self.tokenizer = _load_tokenizer(files, trust_remote_code)
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise FatalError(f"{type(self.tokenizer).__name__} is not supported: it does not use its tokenizer.json")
        self.backend: Tokenizer = self.tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.max_chars_per_token: int = max(map(len, self.backend.get_vocab()))
        self.eos_token_id: int | None = self.tokenizer.eos_token_id
        self.chat_template: Any = self.tokenizer.chat_template
        if not self.chat_template:
            self.chat_template = files.json(PROCESSOR_CHAT_TEMPLATE).get("chat_template")
        self._lowercase = bool(files.json(TRANSFORMER_CONFIG).get("do_lower_case"))

    def token_of(self, token_id: int) -> str:
        token: str | None = self.backend.id_to_token(token_id)
        if token is None:
            raise FatalError(f"the tokenizer lacks the token {token_id} for images; --max-images 0 serves text alone")
        return token

    def decode(self, token_ids: list[int]) -> str:
        return str(self.backend.decode(token_ids, skip_special_tokens=False))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if self._lowercase:
            text = text.lower()
        # Only the batch methods release the GIL for the heartbeat thread, and this one also skips the offsets.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        token_ids: list[int] = encoding.ids
        if add_special_tokens and self._has_doubled_bos(token_ids):
            return token_ids[1:]
        return token_ids

    def _has_doubled_bos(self, token_ids: list[int]) -> bool:
        """Whether the text began with the BOS token, and the tokenizer has put another ahead of it."""
        bos = [self.tokenizer.bos_token_id]
        if token_ids[:2] != bos + bos:
            return False
        return bool(self.backend.encode("").ids[:1] == bos)


def _load_tokenizer(files: ModelFiles, trust_remote_code: bool) -> Any:
    if trust_remote_code:
        files.fetch_code("AutoTokenizer")
    try:
        if files.has_tokenizer_json():
            return AutoTokenizer.from_pretrained(files.folder, trust_remote_code=trust_remote_code)
        config = files.json("tokenizer_config.json") if files.has_tokenizer() else {"chat_template": STAND_IN_TEMPLATE}
        return PreTrainedTokenizerFast(tokenizer_object=read_tokenizer(files), **config)
    except FatalError:
        raise
    except Exception as error:  # transformers passes on whatever its parsers raise.
        if not trust_remote_code and "trust_remote_code" in str(error):
            raise FatalError(f"the tokenizer of {files.source} is its own code: see --trust-remote-code") from None
        raise FatalError(f"cannot load the tokenizer.json of {files.source}: {error}") from None
