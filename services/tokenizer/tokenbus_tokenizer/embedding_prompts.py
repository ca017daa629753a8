"""Chooses the prompt that a sentence-transformers model puts ahead of a text, and counts its tokens."""

from tokenbus_common.errors import RequestError
from tokenbus_common.json_types import Json
from tokenbus_common.model.embedding_config import default_prompt, named_prompts
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_tokenizer.encoder import Encoder


class EmbeddingPrompts:
    """A chosen prompt is called an instruction here, since a request's `prompt` is the input that follows it."""

    def __init__(self, model_config: Json, encoder: Encoder) -> None:
        self.default = default_prompt(model_config)
        self._by_name = named_prompts(model_config)
        self._encoder = encoder
        self._special_token_ids = frozenset(encoder.tokenizer.all_special_ids)

    def instruction_for(self, request: InferenceRequest) -> str:
        """The text that goes ahead of the request's input. Token ids are embedded as they are."""
        name = request.prompt_name
        is_token_ids = isinstance(request.prompt, list)
        if name is None:
            return "" if is_token_ids else self.default
        if name not in self._by_name:
            names = ", ".join(sorted(self._by_name))
            raise RequestError(f"prompt_name: {name!r} is none of this model's prompts, which are: {names}")
        instruction = self._by_name[name]
        if instruction and is_token_ids:
            raise RequestError(f"the prompt {name!r} can go ahead of a text, but not of token ids")
        return instruction

    def count_tokens(self, instruction: str, add_special_tokens: bool) -> int:
        """As sentence-transformers counts: the instruction is encoded alone, less a closing special token."""
        if not instruction:
            return 0
        token_ids = self._encoder.encode(instruction, add_special_tokens)
        ends_with_special_token = bool(token_ids) and token_ids[-1] in self._special_token_ids
        return len(token_ids) - 1 if ends_with_special_token else len(token_ids)
