"""Reading the input file: one request on each line. A line that is wrong does not affect the others."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from tokenbus_common.errors import FatalError

MAX_LINE_CHARS = 96 << 20  # more than the largest body that a gateway takes, with its images
MAX_CUSTOM_ID_CHARS = 1024
ROUTE = re.compile(r"(/[\w-]{1,64}){1,8}", re.ASCII)  # a path alone, so that a row cannot name another server
STREAM_FIELDS = ("stream", "stream_options")
BYTE_ORDER_MARK = "\ufeff"  # starts any line where files were joined

# A result's id is a digest of its request, by which a rerun notices that a row has changed.
RESULT_ID_PREFIX = "batch_req_v1_"

CustomId = str | int


@dataclass(frozen=True, slots=True)
class Request:
    result_id: str
    custom_id: CustomId
    route: str
    body: bytes


@dataclass(frozen=True, slots=True)
class InvalidLine:
    result_id: str
    custom_id: CustomId | None  # None if the line has none, or none of its own
    line_number: int
    code: str
    cause: str

    @classmethod
    def at(cls, line_number: int, code: str, cause: str, custom_id: CustomId | None = None) -> "InvalidLine":
        identity = [line_number if custom_id is None else custom_id, cause]
        return cls(_result_id(json.dumps(identity).encode()), custom_id, line_number, code, cause)

    @property
    def message(self) -> str:
        return f"line {self.line_number}: {self.cause}"


Row = Request | InvalidLine


def read_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Each row with its line number. Blank lines are no rows."""
    try:
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            for line_number, line in enumerate(_read_lines(file), start=1):
                if line is None:
                    cause = f"it is longer than the limit of {MAX_LINE_CHARS:,} characters"
                    yield line_number, InvalidLine.at(line_number, "line_too_long", cause)
                elif text := line.lstrip(BYTE_ORDER_MARK).strip():
                    yield line_number, _parse_row(text, line_number)
    except OSError as error:
        raise FatalError(f"cannot read {path}: {error.strerror}") from None


def _read_lines(file: TextIO) -> Iterator[str | None]:
    """None stands for a line past the limit, which is never held whole."""
    while line := file.readline(MAX_LINE_CHARS + 1):
        if line.endswith("\n") or len(line) <= MAX_LINE_CHARS:
            yield line
            continue
        while line and not line.endswith("\n"):
            line = file.readline(MAX_LINE_CHARS)
        yield None


def _parse_row(text: str, line_number: int) -> Row:
    try:
        fields = _parse_object(text)
    except ValueError as error:
        return InvalidLine.at(line_number, "invalid_json_line", str(error))

    custom_id = fields.get("custom_id")
    if not isinstance(custom_id, str | int) or not 0 < len(str(custom_id)) <= MAX_CUSTOM_ID_CHARS:
        cause = f"it needs a custom_id: a string of 1 to {MAX_CUSTOM_ID_CHARS:,} characters, or an integer"
        return InvalidLine.at(line_number, "invalid_custom_id", cause)
    if problem := _find_problem(fields):
        return InvalidLine.at(line_number, "invalid_request", problem, custom_id)

    whole_reply_body = {name: value for name, value in fields["body"].items() if name not in STREAM_FIELDS}
    body = json.dumps(whole_reply_body, ensure_ascii=False, separators=(",", ":"))
    body_bytes = body.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape again
    result_id = _result_id(json.dumps([custom_id, fields["url"]]).encode() + body_bytes)
    return Request(result_id, custom_id, fields["url"], body_bytes)


def _parse_object(text: str) -> dict[str, Any]:
    try:
        text.encode()  # fails for the surrogates that stand for undecodable bytes
        fields = json.loads(text)
    except UnicodeEncodeError:
        raise ValueError("it is not UTF-8; save the file in that encoding") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg}: column {error.colno}); write one object on each line") from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object; write one object on each line")
    return fields


def _find_problem(fields: dict[str, Any]) -> str | None:
    if str(fields.get("method") or "POST").upper() != "POST":
        return "its method must be POST"
    route = fields.get("url")
    if not isinstance(route, str) or not ROUTE.fullmatch(route):
        return "its url must be a path such as /v1/chat/completions"
    if not isinstance(fields.get("body"), dict):
        return "its body must be a JSON object"
    return None


def _result_id(identity: bytes) -> str:
    return RESULT_ID_PREFIX + hashlib.sha256(identity).hexdigest()[:24]
