"""From a prompt or a chat to token ids, as the model's own tokenizer and template do it."""

import jinja2
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tokenbus_common.errors import FatalError, RequestError
from tokenbus_common.model_files import ModelFiles
from tokenbus_common.request import ChatMessage
from tokenbus_common.vocabulary import STAND_IN_TEMPLATE, has_tokenizer, read_tokenizer


class Encoder:
    """Safe to share between threads."""

    def __init__(self, files: ModelFiles) -> None:
        try:
            self._tokenizer = (
                AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False)
                if has_tokenizer(files)
                else PreTrainedTokenizerFast(tokenizer_object=read_tokenizer(files), chat_template=STAND_IN_TEMPLATE)
            )
        except Exception as error:  # transformers passes on whatever its parsers raise
            raise FatalError(f"cannot load the tokenizer.json of {files.source}: {error}") from None
        self._backend = self._tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.longest_token: int = max(map(len, self._backend.get_vocab()))  # in characters, at most
        end = self._tokenizer.eos_token_id
        self.end_tokens: list[int] = [] if end is None else [end]

    def render(self, messages: list[ChatMessage]) -> str:
        if not self._tokenizer.chat_template:
            raise RequestError("this model has no chat template; send it a prompt instead of messages")
        try:
            chat = [_as_templates_expect(message) for message in messages]
            return str(self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RequestError(f"the model's chat template refuses these messages: {error}") from None

    def encode(self, text: str, templated: bool) -> list[int]:
        # A template writes its own special tokens. Of the calls that encode, only those for batches release the GIL.
        tokens: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=not templated)[0].ids
        start = self._tokenizer.bos_token_id
        if not templated and tokens[:2] == [start, start] and self._backend.encode("").ids[:1] == [start]:
            return tokens[1:]  # the text began with the start token that the tokenizer adds
        return tokens


def _as_templates_expect(message: ChatMessage) -> dict[str, str]:
    content = message.content if isinstance(message.content, str) else "\n".join(part.text for part in message.content)
    fields = {"role": "system" if message.role == "developer" else message.role, "content": content}
    return {**fields, "name": message.name} if message.name else fields
