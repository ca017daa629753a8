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


class FatalError(Exception):
    """A process cannot go on, and starting it again will not help. Shown as one message, with no traceback."""


class RequestError(Exception):
    """One request cannot be served."""

    def __init__(self, message: str, code: ErrorCode = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


def explain(error: ValidationError) -> str:
    """Name the first few bad fields without quoting their values, which may be prompts."""
    problems = error.errors(include_url=False, include_input=False)[:3]
    return "; ".join(describe_problem(problem["loc"], problem["type"], problem["msg"]) for problem in problems)


def describe_problem(place: tuple[int | str, ...], kind: str, message: str) -> str:
    message = "this field is not supported" if kind == "extra_forbidden" else message.removeprefix("Value error, ")
    return f"{'.'.join(map(str, place))[:200]}: {message}" if place else message
