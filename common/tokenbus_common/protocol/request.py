"""What a client may ask for, and the limits on it that need no knowledge of the model."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    StrictInt,
    StrictStr,
    Tag,
    model_validator,
)
from pydantic_core import from_json

MAX_REQUEST_BYTES = 16 << 20  # for any model; the gateway lowers it to suit the context
MAX_FIELDS = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 4096  # in logit_bias, and in stop_token_ids
MAX_MESSAGES = 16384
MAX_TOOLS = 128
MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 1 << 17  # log-probabilities in one message or body; other streams wait while it is worded
MAX_JSON_BYTES, MAX_JSON_DEPTH = 256 << 10, 64  # of a schema, a grammar or the template's arguments
DEFAULT_COMPLETION_TOKENS = 16  # as in the OpenAI API; a chat goes on to the end of the context

TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
FinishReason = Literal["stop", "length", "tool_calls"]


def at_most(entries: int) -> Callable[[Any], Any]:
    """Checked first: pydantic would build an error for every entry of a huge map, while all streams wait."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and len(value) > entries:
            raise ValueError(f"it has {len(value)} entries; the limit is {entries}")
        return value

    return check


def _bounded(value: dict[str, Any]) -> dict[str, Any]:
    try:
        size = len(json.dumps(value, allow_nan=False))
    except (TypeError, RecursionError):
        raise ValueError("it is not JSON, or is nested too deeply") from None
    if size > MAX_JSON_BYTES:
        raise ValueError(f"it has {size} bytes; the limit is {MAX_JSON_BYTES}")
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        inner = [each for outer in level for each in (outer.values() if isinstance(outer, dict) else outer)]
        if not (level := [each for each in inner if isinstance(each, dict | list)]):
            return value
    raise ValueError(f"it is nested deeper than the limit of {MAX_JSON_DEPTH}")


JsonObject = Annotated[dict[str, Any], AfterValidator(_bounded), BeforeValidator(at_most(MAX_LISTED_TOKENS))]


class Schema(BaseModel):
    """Input from a client. Unknown fields are refused, and null means the default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if type(fields) is not dict:
            return fields
        return {name: value for name, value in at_most(MAX_FIELDS)(fields).items() if value is not None}


def _parsed(schema: Any) -> Any:
    return from_json(schema) if isinstance(schema, str) else schema


class StructuredOutputs(Schema):
    """What the reply must look like, in vLLM's terms."""

    json_schema: Annotated[
        JsonObject | None, BeforeValidator(_parsed), Field(validation_alias=AliasChoices("json", "json_schema"))
    ] = None
    json_object: Literal[True] | None = None
    regex: Annotated[str, Field(max_length=MAX_JSON_BYTES)] | None = None
    choice: (
        Annotated[list[Annotated[str, Field(max_length=1024)]], Field(min_length=1, max_length=1024, fail_fast=True)]
        | None
    ) = None

    @model_validator(mode="after")
    def _exactly_one(self) -> "StructuredOutputs":
        if sum(value is not None for value in self.__dict__.values()) != 1:
            raise ValueError("give exactly one of json, json_object, regex and choice")
        return self


class SamplingParams(Schema):
    max_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    min_tokens: Annotated[int, Field(ge=0, lt=2**31)] = 0
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    logit_bias: Annotated[
        dict[Annotated[int, Field(ge=0, lt=2**31)], Annotated[float, Field(ge=-100, le=100)]],
        BeforeValidator(at_most(MAX_LISTED_TOKENS)),
    ] = {}
    stop: Annotated[
        list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
        Field(max_length=MAX_STOP_STRINGS, fail_fast=True),
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
        AfterValidator(lambda stops: [stop for stop in stops if stop]),
    ] = []
    stop_token_ids: Annotated[TokenIds, Field(max_length=MAX_LISTED_TOKENS)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    logprobs: Annotated[StrictInt, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None  # how many of the likeliest, too
    echo: bool = False  # the prompt comes back, with its log-probabilities if those are asked for
    structured_outputs: StructuredOutputs | None = None
    watermark: bool = False
    priority: Annotated[int, Field(ge=-(2**31), lt=2**31)] = 0  # the lower starts sooner
    deadline: Annotated[float, Field(gt=0, le=86400)] | None = None  # seconds


# What client libraries add to a message that they send back.
Ignored = Annotated[None, BeforeValidator(lambda _: None, json_schema_input_type=Any)]


class TextPart(Schema):
    type: Literal["text"]
    text: str


def _shape(value: Any) -> str:
    return "list" if isinstance(value, list) else "text"


ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]


class Function(Schema):
    name: ToolName
    description: str | None = None
    parameters: JsonObject = {"type": "object", "properties": {}}
    strict: bool | None = None


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Schema):
    name: ToolName


class NamedTool(Schema):
    type: Literal["function"] = "function"
    function: FunctionName


class FunctionCall(Schema):
    name: str
    arguments: str
    parsed_arguments: Ignored = None


class ToolCall(Schema):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall
    index: Ignored = None


class ChatMessage(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        Annotated[str, Tag("text")] | Annotated[list[TextPart], Field(fail_fast=True), Tag("list")],
        Discriminator(_shape),
    ] = ""
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: Ignored = None  # our own replies have it twice
    annotations: Ignored = None
    parsed: Ignored = None


class Chat(Schema):
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = {}


Prompt = Annotated[Annotated[StrictStr, Tag("text")] | Annotated[TokenIds, Tag("list")], Discriminator(_shape)]


def _check_iso_time(text: str) -> str:
    datetime.fromisoformat(text)
    return text


class InferenceRequest(Schema):
    """One request: a prompt or a chat, and the tokens that an earlier attempt at it gave."""

    task: Literal["generate", "embed", "tokenize", "detokenize"] = "generate"
    model: str | None = None  # an adapter's name, or the model's
    adapter_digest: str | None = None  # of the adapter that gave the output
    model_digest: str | None = None  # the `ModelInfo.digest` of the model that gave the output
    # The time that a chat template sees, in ISO 8601 with its offset, so that every attempt renders the same prompt.
    prompt_time: Annotated[str, Field(max_length=64), AfterValidator(_check_iso_time)] | None = None
    prompt: Prompt | None = None
    chat: Chat | None = None
    add_special_tokens: bool = True  # to a prompt that is text
    sampling: SamplingParams = SamplingParams()
    output: TokenIds = []
    choices: Annotated[int, Field(ge=1, lt=2**31)] = 1  # of the HTTP request that it is one of; they share some limits

    @model_validator(mode="after")
    def _prompt_or_chat(self) -> "InferenceRequest":
        if (self.prompt is None) == (self.chat is None):
            raise ValueError("give either a prompt or a chat")
        return self
