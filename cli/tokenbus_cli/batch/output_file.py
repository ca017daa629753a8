"""The output file: one result on each line, appended as it ends. It is also all that a rerun knows of earlier runs."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from tokenbus_cli.batch.input_file import CustomId, InvalidLine, Request
from tokenbus_common.errors import FatalError

MAX_LINE_BYTES = 1 << 30
MAX_CAUSE_CHARS = 300


@dataclass(frozen=True, slots=True)
class Result:
    """The fields of one line. `response` is the server's answer, of any status; without one there is an `error`."""

    id: str
    custom_id: CustomId | None
    response: dict[str, Any] | None = None
    error: dict[str, Any] | None = None

    @classmethod
    def of_answer(cls, request: Request, status: int, request_id: str | None, body: object) -> "Result":
        response = {"status_code": status, "request_id": request_id or request.result_id, "body": body}
        return cls(request.result_id, request.custom_id, response=response)

    @classmethod
    def of_failure(cls, request: Request, code: str, message: str) -> "Result":
        return cls(request.result_id, request.custom_id, error={"code": code, "message": message})

    @classmethod
    def of_invalid_line(cls, line: InvalidLine) -> "Result":
        error = {"code": line.code, "message": line.message, "line": line.line_number}
        return cls(line.result_id, line.custom_id, error=error)

    @property
    def has_failed(self) -> bool:
        return self.response is None or self.response.get("status_code") != 200

    def describe_failure(self) -> str:
        """One short line, in which the file's and the server's text cannot control a terminal."""
        match self.response:
            case {"status_code": status, "body": {"error": {"message": message}} | message}:
                cause = f"HTTP {status}: {message}"
            case _:
                cause = str((self.error or {}).get("message"))
        if self.custom_id is not None:
            cause = f"custom_id {self.custom_id!r}: {cause}"
        return "".join(char if char.isprintable() else " " for char in cause[:MAX_CAUSE_CHARS])

    def encode(self) -> bytes:
        """ASCII, so that no reader takes a character of a reply, such as U+2028, for the end of a line."""
        fields = {"id": self.id, "custom_id": self.custom_id, "response": self.response, "error": self.error}
        return json.dumps(fields).encode() + b"\n"


class OutputFile:
    """Locked against other runs until it is closed. A pipe or a terminal is only written to."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._explaining_errors():
            self._file = self._open_locked(path)
            self._is_regular_file = path.is_file()

    def recover(self, *, drop_failed: bool) -> Iterator[Result]:
        """Yield the results of earlier runs, and leave the file with only those. Call it before `append`."""
        if not self._is_regular_file:
            return
        with self._explaining_errors():
            if drop_failed:
                self._drop_failed()
            for result, _ in self._read_and_mend():
                yield result

    def append(self, result: Result) -> None:
        with self._explaining_errors():
            self._file.write(result.encode())
            self._file.flush()

    def close(self) -> None:
        with self._explaining_errors(), self._file:
            if self._is_regular_file:
                os.fsync(self._file.fileno())

    def _read_and_mend(self) -> Iterator[tuple[Result, bytes]]:
        """Each result with its line. A last line that a kill has cut short is removed, and nothing else ever is."""
        with self._path.open("rb") as file:
            line_number = 0
            while line := file.readline(MAX_LINE_BYTES):
                line_number += 1
                is_unfinished = not line.endswith(b"\n") and len(line) < MAX_LINE_BYTES
                if result := _parse_result(line):
                    yield result, line.rstrip() + b"\n"
                elif is_unfinished and _is_cut_short(line):
                    self._file.truncate(file.tell() - len(line))
                    return
                elif line.strip():
                    raise FatalError(
                        f"line {line_number} of {self._path} is no batch result; "
                        "choose another --output, or remove that line"
                    )
                if is_unfinished:
                    self._file.write(b"\n")
                    self._file.flush()
                    return

    def _drop_failed(self) -> None:
        """A copy takes the file's place in one step, so a kill leaves one or the other whole."""
        target = self._path.resolve()
        copy_path = target.with_name(f".{target.name}.tmp")
        copy = self._open_locked(copy_path)
        try:
            copy.truncate(0)
            shutil.copymode(target, copy_path)
            copy.writelines(line for result, line in self._read_and_mend() if not result.has_failed)
            copy.flush()
            os.fsync(copy.fileno())
            copy_path.replace(target)
        except BaseException:
            copy_path.unlink(missing_ok=True)
            with suppress(OSError):
                copy.close()
            raise
        self._file.close()
        self._file = copy

    def _open_locked(self, path: Path) -> BinaryIO:
        file = path.open("ab")
        try:
            if path.is_file():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise FatalError(f"another run is writing to {self._path}") from None
        return file

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FatalError(f"cannot write to {self._path}: {error.strerror}") from None


def _parse_result(line: bytes) -> Result | None:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return None
    match fields:
        case {"custom_id": str() | int() | None as custom_id, "response": dict() | None as response}:
            error = fields.get("error")
            return Result(str(fields.get("id")), custom_id, response, error if isinstance(error, dict) else None)
    return None


def _is_cut_short(line: bytes) -> bool:
    """Whether the line is the start of a JSON object. After a power cut, a file may end in zeros instead."""
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return line.startswith((b"{", b"\0"))
    return False
