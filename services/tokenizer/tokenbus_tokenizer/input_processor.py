"""From what a client has asked to what the scheduler runs, or to the answer itself where no model is needed."""

from functools import cached_property
from hashlib import blake2b

from tokenbus_common.errors import RequestError
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.info import ModelInfo
from tokenbus_common.protocol.output import DirectResult
from tokenbus_common.protocol.records import ParserConfig
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.protocol.scheduling import Encode, Submit
from tokenbus_common.text.grammar import GrammarCompiler
from tokenbus_common.text.tool_formats import TOOL_FORMATS
from tokenbus_tokenizer.chat import Template, forced_tools, several_calls
from tokenbus_tokenizer.checks import check, check_tokens, prompt_limit
from tokenbus_tokenizer.encoder import Encoder
from tokenbus_tokenizer.grammars import call_grammar, structure_grammar, validate_grammar


class InputProcessor:
    def __init__(self, files: ModelFiles, model: ModelInfo, trust_remote_code: bool = False) -> None:
        self.model, self._files, self._encoder = model, files, Encoder(files, trust_remote_code)
        self._template = Template(self._encoder, model)

    def prepare(self, request: Encode) -> Submit | DirectResult:
        ask, model, attempt = request.request, self.model, request.route.attempt
        if ask.adapter_digest not in (None, model.adapter_digest(ask.model)):
            raise RequestError("the adapter has changed since the reply began", "unavailable")
        adapter = model.adapter_named(ask.model)
        given = self._template.render(ask.chat) if ask.chat else ask.prompt or []
        prompt = self._tokens(given, ask) if isinstance(given, str) else given
        check_tokens("prompt", prompt, model)
        if ask.task in ("tokenize", "detokenize"):
            text = self._encoder.decode(prompt) if ask.task == "detokenize" else ""
            return DirectResult(attempt=attempt, token_ids=prompt, text=text)
        if model.is_embedding_model != (ask.task == "embed"):
            raise RequestError(
                f"{model.name} gives {'embeddings, not text' if model.is_embedding_model else 'text, not embeddings'}"
            )

        grammar, reading = self._grammar(ask), ParserConfig()
        if ask.chat and isinstance(given, str):
            salt = int.from_bytes(blake2b(f"{ask.sampling.seed} {given}".encode(), digest_size=7).digest())
            reading = self._template.reading(ask.chat, given, bool(grammar), salt)
        ends = [*model.eos_token_ids, *self._encoder.end_tokens] if grammar or not ask.sampling.ignore_eos else []
        ends += self._matchers.eos_token_ids if grammar else []
        submit = Submit(
            route=request.route,
            prompt_token_ids=_truncated(prompt, ask),
            output_token_ids=ask.output,
            sampling=ask.sampling,
            stop_token_ids=sorted(
                {*ask.sampling.stop_token_ids, *(token for token in ends if token < model.vocab_size)}
            ),
            recovery_timeout=request.recovery_timeout,
            grammar=grammar,
            parser_config=reading,
            adapter_index=model.adapters.index(adapter) if adapter else None,
        )
        check(submit, model, ask.choices)
        return submit

    def _tokens(self, text: str, ask: InferenceRequest) -> list[int]:
        must_fit = ask.task != "tokenize" and not ask.sampling.truncate_prompt_tokens
        if must_fit and len(text) > self.model.max_input_tokens * self._encoder.longest_token:
            raise RequestError(f"the prompt has {len(text)} characters; {prompt_limit(self.model)}")
        return self._encoder.encode(text, ask.add_special_tokens and not ask.chat)  # a template writes its own

    def _grammar(self, ask: InferenceRequest) -> str | None:
        structure, tools = ask.sampling.structured_outputs, forced_tools(ask.chat) if ask.chat else []
        if tools and ask.chat:  # a call leaves no answer for a structure to apply to
            form = TOOL_FORMATS[self._template.tool_format]
            grammar = call_grammar(tools, several_calls(ask.chat), form, self._encoder.added_token)
        elif structure:
            grammar = structure_grammar(structure)
        else:
            return None
        if ask.sampling.min_tokens:
            raise RequestError("min_tokens cannot be used with a grammar, which decides where the reply ends")
        if not self.model.eos_token_ids:
            raise RequestError("a grammar needs an end token, and this model's config.json names none")
        validate_grammar(grammar, self._matchers)
        return grammar

    @cached_property
    def _matchers(self) -> GrammarCompiler:
        return GrammarCompiler(self._files, self.model)


def _truncated(prompt: list[int], ask: InferenceRequest) -> list[int]:
    """A reply continues the prompt's end. An embedding is of its start, with the closing special token."""
    most = ask.sampling.truncate_prompt_tokens
    if most is None or len(prompt) <= most:
        return prompt
    return prompt[: most - 1] + prompt[-1:] if ask.task == "embed" else prompt[-most:]
