"""From text to token ids and back, as the model's own tokenizer does it."""

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tokenbus_common.errors import FatalError
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.vocabulary import STAND_IN_TEMPLATE, has_tokenizer, read_tokenizer


class Encoder:
    """Safe to share between threads."""

    def __init__(self, files: ModelFiles, trust_remote_code: bool = False) -> None:
        if trust_remote_code:
            files.fetch_code("AutoTokenizer")
        try:
            self.tokenizer = (
                AutoTokenizer.from_pretrained(files.folder, trust_remote_code=trust_remote_code)
                if has_tokenizer(files)
                else PreTrainedTokenizerFast(tokenizer_object=read_tokenizer(files), chat_template=STAND_IN_TEMPLATE)
            )
        except Exception as error:  # transformers passes on whatever its parsers raise
            if not trust_remote_code and "trust_remote_code" in str(error):
                raise FatalError(f"the tokenizer of {files.source} is its own code: see --trust-remote-code") from None
            raise FatalError(f"cannot load the tokenizer.json of {files.source}: {error}") from None
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise FatalError(f"{type(self.tokenizer).__name__} is not supported: it does not use its tokenizer.json")
        self._backend = self.tokenizer.backend_tokenizer
        self.lowercase = bool(files.json("sentence_bert_config.json").get("do_lower_case"))
        self._backend.no_truncation()
        self._backend.no_padding()
        self.longest_token: int = max(map(len, self._backend.get_vocab()))  # in characters, at most
        end = self.tokenizer.eos_token_id
        self.end_tokens: list[int] = [] if end is None else [end]

    def added_token(self, text: str) -> int | None:
        added: dict[str, int] = self.tokenizer.get_added_vocab()
        return added.get(text)

    def decode(self, tokens: list[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=False))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        text = text.lower() if self.lowercase else text
        # Of the calls that encode, only those for batches release the GIL.
        tokens: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        start = self.tokenizer.bos_token_id
        if add_special_tokens and tokens[:2] == [start, start] and self._backend.encode("").ids[:1] == [start]:
            return tokens[1:]  # the text began with the start token that the tokenizer adds
        return tokens
