"""What a client may request, and the limits on a request that need no knowledge of the model."""

from datetime import datetime
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Discriminator,
    Field,
    StrictInt,
    StrictStr,
    Tag,
    model_validator,
)
from pydantic_core import from_json, to_json

from tokenbus_common.protocol.images import DIGEST_URL_PREFIX
from tokenbus_common.protocol.validation import (
    MAX_JSON_BYTES,
    Hint,
    Ignored,
    JsonObject,
    Schema,
    UnservedFields,
    at_most,
    at_most_nested,
    at_most_values,
)

MAX_REQUEST_BYTES = 16 << 20  # for any model; the gateway lowers the limit to suit the context
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 4096  # in logit_bias, and in stop_token_ids
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 128
MAX_BAD_WORD_TOKENS = 32
MAX_CHOICE_STRINGS = 1024  # in structured_outputs.choice
MAX_CHOICE_LENGTH = 1024
MAX_CACHE_SALT_LENGTH = 1024
MAX_PROMPT_NAME_LENGTH = 256
MAX_MESSAGES = 16384
MAX_MESSAGE_PARTS = 16384  # the content parts and tool calls of all messages together
MAX_SCHEMA_TEXT_LENGTH = 4 * MAX_JSON_BYTES  # of a schema that is sent as a string, which may be indented
MAX_TOOLS = 1024  # an agent with a few MCP servers has hundreds
MAX_TOOL_VALUES = 1 << 18  # the JSON values of all tools together
MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 1 << 17  # in one bus message or response body; other streams wait while logprobs are serialized
MAX_DEADLINE_SECONDS = 86400
TRUNCATE_TO_FIT = -1  # as truncate_prompt_tokens
DEFAULT_COMPLETION_TOKENS = 16  # as in the OpenAI API; a chat goes on to the end of the context

FinishReason = Literal["stop", "length", "tool_calls"]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
NonNegativeInt32 = Annotated[int, Field(ge=0, lt=2**31)]
PositiveInt32 = Annotated[int, Field(ge=1, lt=2**31)]
TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,256}$")]


def _text_or_list(value: Any) -> str:
    """Picks one member of a union, so that an error names only the member that the client meant."""
    return "list" if isinstance(value, list) else "text"


def _parse_if_text(schema: Any) -> Any:
    if not isinstance(schema, str):
        return schema
    if len(schema) > MAX_SCHEMA_TEXT_LENGTH:
        raise ValueError(f"it has {len(schema)} characters; the limit is {MAX_SCHEMA_TEXT_LENGTH}")
    return from_json(schema.encode(errors="surrogatepass"))  # A lone surrogate is then invalid JSON.


def _dump_if_object(arguments: Any) -> Any:
    return to_json(arguments).decode() if isinstance(arguments, dict) else arguments


def _check_truncation(num_tokens: int) -> int:
    if num_tokens < 1 and num_tokens != TRUNCATE_TO_FIT:
        raise ValueError(f"it must be at least 1, or {TRUNCATE_TO_FIT} for as many tokens as fit")
    return num_tokens


BadWords = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_BAD_WORD_LENGTH)]],
    Field(max_length=MAX_BAD_WORDS, fail_fast=True),
]
CacheSalt = Annotated[str, Field(min_length=1, max_length=MAX_CACHE_SALT_LENGTH)]
PromptName = Annotated[str, Field(max_length=MAX_PROMPT_NAME_LENGTH)]
Truncation = Annotated[int, Field(lt=2**31), AfterValidator(_check_truncation)]
SchemaOrText = Annotated[JsonObject, BeforeValidator(_parse_if_text)]
Regex = Annotated[str, Field(max_length=MAX_JSON_BYTES)]
GrammarText = Annotated[str, Field(max_length=MAX_JSON_BYTES)]
ChoiceStrings = Annotated[
    list[Annotated[str, Field(max_length=MAX_CHOICE_LENGTH)]],
    Field(min_length=1, max_length=MAX_CHOICE_STRINGS, fail_fast=True),
]
LogitBias = Annotated[
    dict[NonNegativeInt32, Annotated[float, Field(ge=-100, le=100)]],
    at_most(MAX_LISTED_TOKENS),
]
StopStrings = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOP_STRINGS, fail_fast=True),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    AfterValidator(lambda stops: [stop for stop in stops if stop]),
]


class StructuredOutputs(Schema):
    """What the reply must look like, in vLLM's terms."""

    unserved_fields: ClassVar[UnservedFields] = {
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_additional_properties": (False,),
    }

    json_schema: Annotated[SchemaOrText | None, Field(validation_alias=AliasChoices("json", "json_schema"))] = None
    json_object: Literal[True] | None = None
    regex: Regex | None = None
    choice: ChoiceStrings | None = None
    grammar: GrammarText | None = None  # in GBNF, or in llguidance's Lark syntax
    strict: bool = False  # A keyword of the schema that cannot be enforced is refused, and not dropped.

    @model_validator(mode="after")
    def _check_exactly_one(self) -> Self:
        constraints = (self.json_schema, self.json_object, self.regex, self.choice, self.grammar)
        if sum(constraint is not None for constraint in constraints) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self


class SamplingParams(Schema):
    max_tokens: NonNegativeInt32 | None = None
    min_tokens: NonNegativeInt32 = 0
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    logit_bias: LogitBias = {}
    bad_words: BadWords = []
    stop: StopStrings = []
    stop_token_ids: Annotated[TokenIds, Field(max_length=MAX_LISTED_TOKENS)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: Truncation | None = None
    # The number of top logprobs at each position. With 0, only the sampled token has its logprob.
    logprobs: Annotated[StrictInt, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    echo: bool = False  # the prompt comes back, with its logprobs if `logprobs` is set
    structured_outputs: StructuredOutputs | None = None
    watermark: bool = False
    cache_salt: CacheSalt | None = None  # Only requests with the same salt share cached blocks.
    priority: Annotated[int, Field(ge=-(2**31), lt=2**31)] = 0  # a lower value starts sooner
    deadline: Annotated[float, Field(gt=0, le=MAX_DEADLINE_SECONDS)] | None = None  # seconds

    def given_fields(self) -> dict[str, Any]:
        """The sampling fields that the client has set. Only the gateway knows which: the bus drops defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set if name in SamplingParams.model_fields}

    def with_defaults(self, defaults: dict[str, int | float]) -> Self:
        """Fill in the fields that the client has left out."""
        missing = {name: value for name, value in defaults.items() if name not in self.model_fields_set}
        return self.model_copy(update=missing) if missing else self


class TextPart(Schema):
    type: Literal["text"]
    text: str


class ImageUrl(Schema):
    unserved_fields: ClassVar[UnservedFields] = {"file_id": ()}

    url: str
    detail: Hint = None  # The model's own processor decides the size.


def _url_to_object(image_url: Any) -> Any:
    return {"url": image_url} if isinstance(image_url, str) else image_url


class ImagePart(Schema):
    unserved_fields: ClassVar[UnservedFields] = {"file_id": ()}

    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, BeforeValidator(_url_to_object, json_schema_input_type=str | ImageUrl)]

    @property
    def digest(self) -> str:
        """Of a part that a gateway has put on the bus."""
        return self.image_url.url.removeprefix(DIGEST_URL_PREFIX)


ContentParts = Annotated[list[Annotated[TextPart | ImagePart, Field(discriminator="type")]], Field(fail_fast=True)]
MessageContent = Annotated[
    Annotated[str, Tag("text")] | Annotated[ContentParts, Tag("list")], Discriminator(_text_or_list)
]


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


class AllowedToolList(Schema):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[NamedTool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class AllowedTools(Schema):
    """The prompt shows all tools, so that it stays in the prefix cache, and the reply may call only these."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedToolList


def _tool_choice_kind(choice: Any) -> str:
    if isinstance(choice, str):
        return "mode"
    is_list = isinstance(choice, AllowedTools) or (isinstance(choice, dict) and choice.get("type") == "allowed_tools")
    return "allowed" if is_list else "named"


ToolMode = Literal["auto", "none", "required"]
ToolChoice = Annotated[
    Annotated[ToolMode, Tag("mode")] | Annotated[NamedTool, Tag("named")] | Annotated[AllowedTools, Tag("allowed")],
    Discriminator(_tool_choice_kind),
]


class FunctionCall(Schema):
    name: str
    arguments: Annotated[str, BeforeValidator(_dump_if_object)] = ""
    parsed_arguments: Ignored = None


class ToolCall(Schema):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall
    index: Ignored = None


class ChatMessage(Schema):
    """One message. The ignored fields are those that client libraries add to a reply that they send back."""

    unserved_fields: ClassVar[UnservedFields] = {"function_call": (), "audio": (), "images": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: MessageContent = ""
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # another name for reasoning_content
    annotations: Ignored = None
    parsed: Ignored = None

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "\n".join(part.text for part in self.content if isinstance(part, TextPart))

    @property
    def image_parts(self) -> list[ImagePart]:
        return [] if isinstance(self.content, str) else [part for part in self.content if isinstance(part, ImagePart)]


ChatMessages = Annotated[
    list[ChatMessage],
    Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
    # Of the validators that run before a field's own, the last runs first.
    at_most_nested(MAX_MESSAGE_PARTS, fields=("content", "tool_calls"), what="parts and tool calls"),
    at_most(MAX_MESSAGES),
]


class Conversation(Schema):
    """The fields of a chat that have the same form on the bus and in OpenAI's API."""

    messages: ChatMessages
    tools: Annotated[list[Tool], Field(fail_fast=True), at_most_values(MAX_TOOL_VALUES), at_most(MAX_TOOLS)] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    chat_template_kwargs: JsonObject = {}

    @property
    def image_parts(self) -> list[ImagePart]:
        return [part for message in self.messages for part in message.image_parts]


class Chat(Conversation):
    # What the content must look like. Unlike `structured_outputs`, it leaves room for reasoning and for tool calls.
    response_format: StructuredOutputs | None = None

    @classmethod
    def of(cls, conversation: Conversation, **overrides: Any) -> "Chat":
        """The chat within a request body. The fields are validated already, so it is built unchecked."""
        fields = {name: getattr(conversation, name) for name in Conversation.model_fields}
        return cls.model_construct(**fields | overrides)


Prompt = Annotated[Annotated[StrictStr, Tag("text")] | Annotated[TokenIds, Tag("list")], Discriminator(_text_or_list)]


def _check_iso_time(text: str) -> str:
    datetime.fromisoformat(text)
    return text


class InferenceRequest(Schema):
    """One request: a prompt or a chat, and the tokens that an earlier attempt generated."""

    task: Literal["generate", "embed", "rerank", "tokenize", "detokenize"] = "generate"
    model: str | None = None  # an adapter's name, or the model's
    adapter_digest: str | None = None  # of the adapter that gave the output
    model_digest: str | None = None  # the `ModelInfo.digest` of the model that gave the output
    # The time that a chat template sees, in ISO 8601 with its offset, so that every attempt renders the same prompt.
    prompt_time: Annotated[str, Field(max_length=64), AfterValidator(_check_iso_time)] | None = None
    prompt: Prompt | None = None
    query: str | None = None  # for which a reranker scores the prompt, as a document
    max_document_tokens: PositiveInt32 | None = None  # to which that document is cut first
    chat: Chat | None = None
    add_special_tokens: bool = True  # to a prompt that is text
    sampling: SamplingParams = SamplingParams()
    dimensions: PositiveInt32 | None = None  # of an embedding, which is cut to its leading ones
    prompt_name: PromptName | None = None  # of the embedding model's prompt that goes ahead of the text
    output: TokenIds = []
    # The number of choices in the HTTP request that this request belongs to. The choices share some limits.
    choices: PositiveInt32 = 1

    @model_validator(mode="after")
    def _check_prompt_or_chat(self) -> Self:
        if (self.prompt is None) == (self.chat is None):
            raise ValueError("give either a prompt or a chat")
        return self

    @model_validator(mode="after")
    def _check_query(self) -> Self:
        has_query = self.query is not None
        is_valid = (has_query and isinstance(self.prompt, str)) if self.task == "rerank" else not has_query
        if not is_valid:
            raise ValueError("query: it goes with the task rerank, and with a prompt that is text")
        return self

    @model_validator(mode="after")
    def _check_max_document_tokens(self) -> Self:
        if self.max_document_tokens and self.task != "rerank":
            raise ValueError("max_document_tokens: only the task rerank has a document")
        return self

    @model_validator(mode="after")
    def _check_dimensions(self) -> Self:
        if self.dimensions and self.task != "embed":
            raise ValueError("dimensions: only an embedding has them")
        return self

    @model_validator(mode="after")
    def _check_prompt_name(self) -> Self:
        if self.prompt_name is not None and self.task != "embed":
            raise ValueError("prompt_name: only the task embed takes one")
        return self
