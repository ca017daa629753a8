"""The two kinds of error that reach a person: one ends a process, the other a request."""

import re
from typing import Literal

from pydantic import ValidationError
from pydantic_core import ErrorDetails

ErrorCode = Literal[
    "invalid_request",
    "unauthorized",
    "unknown_model",
    "deadline",
    "too_large",
    "overloaded",
    "draining",
    "unavailable",
    "internal",
]
MAX_PROBLEMS_SHOWN = 3
MAX_CAUSE_CHARS = 500  # of a library's message inside an error, since it may quote the whole input
MAX_FIELD_PATH_CHARS = 200
PROMPT_TOO_LONG = "prompt is too long"  # begins the message of every overflow

_LEADING_FIELD_PATH = re.compile(rf"[\w.-]{{1,{MAX_FIELD_PATH_CHARS}}}(?=: )", re.ASCII)
# pydantic's own messages for these error types name Python classes and functions.
_MESSAGES_BY_TYPE = {
    "extra_forbidden": "this field is not supported",
    "model_type": "it must be an object",
    "model_attributes_type": "it must be an object",
    "union_tag_invalid": "its type must be one of {expected_tags}, not {tag!r:.40}",
    "union_tag_not_found": "it must be an object with a type",
}


class FatalError(Exception):
    """A process cannot go on, and starting it again will not help. Shown as one message, with no traceback."""


class NoRoomError(FatalError):
    """A worker lacks memory or a free GPU. It may start once older workers have ended."""


class RequestError(Exception):
    """One request cannot be served. A message about one field begins with the field's path: "top_p: ..."."""

    def __init__(self, message: str, code: ErrorCode = "invalid_request", retry_after: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.retry_after = retry_after  # seconds, where it is known when the request will be admitted

    @property
    def param(self) -> str | None:
        """The path of the field at fault. It is read from the message, and so survives the bus."""
        if self.code == "unknown_model":
            return "model"
        path = _LEADING_FIELD_PATH.match(str(self))
        return path[0] if path and self.code == "invalid_request" else None


def prompt_too_long(num_tokens: int, max_tokens: int, limit_name: str = "") -> RequestError:
    """Agents know an overflow by these words, which are those of Anthropic's API, and then shorten their history."""
    return RequestError(f"{PROMPT_TOO_LONG}: {num_tokens} tokens > {max_tokens} maximum {limit_name}".rstrip())


def explain(error: ValidationError) -> str:
    """Name the first few invalid fields without quoting their values, which may be prompts."""
    problems = error.errors(include_url=False, include_input=False)[:MAX_PROBLEMS_SHOWN]
    return "; ".join(describe_problem(problem["loc"], problem) for problem in problems)


def describe_problem(location: tuple[int | str, ...], problem: ErrorDetails) -> str:
    """One of pydantic's errors as "field.path: what is wrong"."""
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] in _MESSAGES_BY_TYPE:
        message = _MESSAGES_BY_TYPE[problem["type"]].format_map(problem.get("ctx", {}))
    if not location:
        return message
    field_path = ".".join(str(part) for part in location)
    return f"{field_path[:MAX_FIELD_PATH_CHARS]}: {message}"
