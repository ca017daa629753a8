"""Decides how a request's reply is constrained by a grammar, and how the detokenizer is to parse it."""

from dataclasses import dataclass, replace

from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.records import ParserConfig
from tokenbus_common.protocol.request import Chat, InferenceRequest, SamplingParams
from tokenbus_common.text.grammars.tokenizer import HiddenTokens
from tokenbus_common.text.grammars.tool_schema import ToolSchema
from tokenbus_common.text.reasoning import HARMONY_REASONING
from tokenbus_common.text.tool_formats import TOOL_FORMATS, call_reader
from tokenbus_tokenizer.chat.template import continued_text
from tokenbus_tokenizer.chat.tools import allows_parallel_calls, callable_tools, requires_call
from tokenbus_tokenizer.chat.traits import TemplateTraits
from tokenbus_tokenizer.reply_grammar import ReplyShape, reply_grammar

_ANY_PARAMETERS = {"type": "object", "additionalProperties": True}


@dataclass(frozen=True)
class ReplyPlan:
    parser_config: ParserConfig
    grammar: str | None = None
    fallback_grammar: str | None = None


def answers_at_once(request: InferenceRequest) -> bool:
    """Whether `structured_outputs` rules the reply from its first token. A required call takes its place."""
    return request.sampling.structured_outputs is not None and not (request.chat and requires_call(request.chat))


class ReplyPlanner:
    def __init__(self, hidden_tokens: HiddenTokens, has_eos_token: bool) -> None:
        self._hidden_tokens = hidden_tokens
        self._has_eos_token = has_eos_token

    def plan_completion(self, sampling: SamplingParams) -> ReplyPlan:
        return self._with_grammar(ParserConfig(), ReplyShape(structured=sampling.structured_outputs), sampling)

    def plan_chat(self, request: InferenceRequest, prompt: str, traits: TemplateTraits, call_salt: int) -> ReplyPlan:
        chat = request.chat
        assert chat
        sampling = request.sampling
        if chat.response_format and sampling.structured_outputs:
            raise RequestError("give response_format or structured_outputs, not both")
        if chat.response_format and chat.response_format.grammar is not None:
            raise RequestError("response_format: a grammar goes in structured_outputs")
        tools = [
            ToolSchema.of(tool.function.name, tool.function.parameters, strict=bool(tool.function.strict))
            for tool in callable_tools(chat)
        ]
        config = _parser_config(chat, tools, traits).model_copy(update={"call_salt": call_salt})
        if answers_at_once(request):  # A leading space then belongs to the reply.
            config = config.model_copy(update={"reasoning": None, "strip_prefix_space": False})
            return self._with_grammar(config, ReplyShape(structured=sampling.structured_outputs), sampling)

        continued = continued_text(chat)
        thinking = traits.thinking.state(prompt, continued)
        config = config.model_copy(update={"starts_in_reasoning": thinking == "begun"})
        shape = ReplyShape(
            structured=chat.response_format,
            tools=tools,
            requires_call=requires_call(chat),
            parallel_calls=allows_parallel_calls(chat),
            reasoning=traits.thinking.markers,
            thinking=thinking,
        )
        if continued is not None and shape.reasoning == HARMONY_REASONING:  # The final message can hold no call.
            return self._with_grammar(config, ReplyShape(structured=chat.response_format), sampling)
        if tools and isinstance(traits.calls.format, str):
            shape = replace(shape, tool_format=TOOL_FORMATS[traits.calls.format])
        elif tools and (not shape.allows_free_text or any(tool.strict for tool in tools)):
            raise RequestError(
                "this model's tool calls can be read but not enforced, so tools cannot be strict, required or used "
                "with a response_format; see --tool-call-format"
            )
        return self._with_grammar(config, shape, sampling)

    def _with_grammar(self, config: ParserConfig, shape: ReplyShape, sampling: SamplingParams) -> ReplyPlan:
        if shape.allows_free_text:
            # A grammar ends the reply after its calls, which these fields forbid.
            must_go_on = sampling.min_tokens or sampling.ignore_eos or not self._has_eos_token
            if shape.tool_format is None or must_go_on:
                return ReplyPlan(config)
        if sampling.min_tokens:
            raise RequestError("min_tokens cannot be used with a grammar, which decides where the reply ends")
        if not self._has_eos_token:
            raise RequestError("a grammar needs an end token, and this model's config.json names none")

        if not shape.tool_format or all(tool.strict for tool in shape.tools):
            return ReplyPlan(config, reply_grammar(shape, self._hidden_tokens))
        loose_tools = [tool if tool.strict else replace(tool, parameters=_ANY_PARAMETERS) for tool in shape.tools]
        fallback_grammar = reply_grammar(replace(shape, tools=loose_tools), self._hidden_tokens)
        try:
            return ReplyPlan(config, reply_grammar(shape, self._hidden_tokens), fallback_grammar)
        except RequestError:  # The grammar is too long.
            return ReplyPlan(config, fallback_grammar)


def _parser_config(chat: Chat, tools: list[ToolSchema], traits: TemplateTraits) -> ParserConfig:
    tool_format = traits.calls.format if tools else None
    if traits.thinking.markers == HARMONY_REASONING:  # Its format frames every reply, with tools or without.
        tool_format = "harmony"
    config = ParserConfig(
        reasoning=traits.thinking.markers,
        tool_format=tool_format,
        parallel_calls=allows_parallel_calls(chat),
        strip_prefix_space=True,
    )
    reader = call_reader(config)
    needs_types = reader is not None and reader.needs_parameter_types
    parameter_types = {tool.name: tool.parameter_types() if needs_types else {} for tool in tools}
    return config.model_copy(update={"tools": parameter_types})
