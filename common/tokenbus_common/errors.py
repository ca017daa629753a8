"""The two kinds of error that reach a person: one ends a process, the other a request."""

from typing import Literal

from pydantic import ValidationError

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
MAX_FIELD_PATH_CHARS = 200


class FatalError(Exception):
    """A process cannot go on, and starting it again will not help. Shown as one message, with no traceback."""


class RequestError(Exception):
    """One request cannot be served."""

    def __init__(self, message: str, code: ErrorCode = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


def explain(error: ValidationError) -> str:
    """Name the first few invalid fields without quoting their values, which may be prompts."""
    problems = error.errors(include_url=False, include_input=False)[:MAX_PROBLEMS_SHOWN]
    return "; ".join(describe_problem(problem["loc"], problem["type"], problem["msg"]) for problem in problems)


def describe_problem(location: tuple[int | str, ...], error_type: str, message: str) -> str:
    """One of pydantic's errors, from its `loc`, `type` and `msg`, as "field.path: what is wrong"."""
    if error_type == "extra_forbidden":
        message = "this field is not supported"
    message = message.removeprefix("Value error, ")
    if not location:
        return message
    field_path = ".".join(str(part) for part in location)
    return f"{field_path[:MAX_FIELD_PATH_CHARS]}: {message}"
