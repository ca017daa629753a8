"""What a part's process is told, and the results that it hands back one at a time."""

import re
import sys
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

Status = Literal["passed", "failed", "skipped", "not run"]
Unit = Literal["tokens/s", "ms", "GB/s", "TFLOP/s"]
MAX_DETAIL_LENGTH = 4000


class Figure(BaseModel):
    value: float  # the median of the samples
    unit: Unit
    samples: list[float]
    aim: float | None = None  # on one H100
    baseline: str | None = None  # the name of the result to compare with
    cost: float | None = None  # the time over the baseline's, less 1
    cost_aim: float | None = None


class Result(BaseModel):
    """A test, or a timed load. A load passes if all its replies are whole, whether or not it reaches its aim."""

    name: str
    status: Status
    seconds: float | None = None
    detail: str | None = None
    figure: Figure | None = None


class PartContext(BaseModel):
    part: str
    folder: Path  # the part's own, which is removed after it
    pattern: re.Pattern[str]  # A test or a load runs only if this is found in its name.
    num_jobs: int  # the tests that run at once
    rehearsal_backend: Literal["triton", "cpu"] | None

    @classmethod
    def from_command_line(cls) -> Self:
        return cls.model_validate_json(sys.argv[1])

    def record(self, result: Result) -> None:
        """A later result replaces one of the same name, so a part first records all that it plans as "not run"."""
        with self._results_file.open("a") as file:
            file.write(result.model_dump_json() + "\n")

    def read_results(self) -> list[Result]:
        if not self._results_file.exists():
            return []
        *lines, _unfinished_line = self._results_file.read_bytes().split(b"\n")
        results = map(Result.model_validate_json, lines)
        return list({result.name: result for result in results}.values())

    @property
    def _results_file(self) -> Path:
        return self.folder / "results.jsonl"
