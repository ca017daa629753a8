"""What a client may ask for, and the limits on it that need no knowledge of the model."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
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

MAX_REQUEST_BYTES = 16 << 20  # for any model; the gateway lowers it to suit the context
MAX_FIELDS = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 4096  # in logit_bias, and in stop_token_ids
MAX_MESSAGES = 16384
DEFAULT_COMPLETION_TOKENS = 16  # as in the OpenAI API; a chat goes on to the end of the context

TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
FinishReason = Literal["stop", "length"]


def at_most(entries: int) -> Callable[[Any], Any]:
    """Checked first: pydantic would build an error for every entry of a huge map, while all streams wait."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and len(value) > entries:
            raise ValueError(f"it has {len(value)} entries; the limit is {entries}")
        return value

    return check


class Schema(BaseModel):
    """Input from a client. Unknown fields are refused, and null means the default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if type(fields) is not dict:
            return fields
        return {name: value for name, value in at_most(MAX_FIELDS)(fields).items() if value is not None}


class Sampling(Schema):
    max_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None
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


class TextPart(Schema):
    type: Literal["text"]
    text: str


def _shape(value: Any) -> str:
    return "list" if isinstance(value, list) else "text"


class ChatMessage(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        Annotated[str, Tag("text")] | Annotated[list[TextPart], Field(fail_fast=True), Tag("list")],
        Discriminator(_shape),
    ]
    name: str | None = None


Messages = Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
Prompt = Annotated[Annotated[StrictStr, Tag("text")] | Annotated[TokenIds, Tag("list")], Discriminator(_shape)]


class Ask(Schema):
    """One request: a prompt or a chat, and the tokens that an earlier attempt at it gave."""

    prompt: Prompt | None = None
    messages: Messages | None = None
    sampling: Sampling = Sampling()
    output: TokenIds = []

    @model_validator(mode="after")
    def _prompt_or_messages(self) -> "Ask":
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either a prompt or messages")
        return self
