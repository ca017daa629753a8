"""The JSON report, and the short table that is printed from it."""

import os
import platform
import subprocess
from collections import Counter
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, computed_field

from benchmarks.gpu.results import Figure, Result
from benchmarks.table import print_header, print_row

FORMAT_VERSION = 1
PACKAGES = ("torch", "triton", "transformers", "numpy")
CARRIED_COMMIT_FILE = Path("wheels/commit")  # from `make gpu-wheels`, for a copy of the tree without .git
COMMAND_SECONDS = 10
MAX_PRINTED_FAILURES = 12
MAX_PRINTED_LINE_LENGTH = 200


class PartReport(BaseModel):
    status: Literal["passed", "failed", "timed out", "skipped", "not run"]
    seconds: float = 0
    results: list[Result] = []
    log_tail: str | None = None

    @classmethod
    def of(cls, exit_status: int | None, results: list[Result], seconds: float, log_tail: str) -> Self:
        """`exit_status` is None for a part whose time ran out."""
        statuses = {result.status for result in results}
        seconds = round(seconds, 1)
        if exit_status is None:
            return cls(status="timed out", seconds=seconds, results=results, log_tail=log_tail)
        if exit_status != 0 or statuses & {"failed", "not run"}:
            return cls(status="failed", seconds=seconds, results=results, log_tail=log_tail)
        return cls(status="passed" if "passed" in statuses else "skipped", seconds=seconds, results=results)


class Report(BaseModel):
    format_version: int = FORMAT_VERSION
    commit: str | None
    gpu: str | None
    rehearsal_backend: str | None  # If this is set, the figures are of tiny shapes on a CPU.
    versions: dict[str, str | None]
    num_cores: int | None
    match: str
    seconds: float = 0
    parts: dict[str, PartReport]

    @classmethod
    def begin(cls, part_names: list[str], match: str, rehearsal_backend: str | None) -> Self:
        versions = {"python": platform.python_version(), "driver": _gpu_property("driver_version")}
        return cls(
            commit=_commit(),
            gpu=None if rehearsal_backend else _gpu_property("name"),
            rehearsal_backend=rehearsal_backend,
            versions=versions | {package: _package_version(package) for package in PACKAGES},
            num_cores=os.cpu_count(),
            match=match,
            parts={name: PartReport(status="not run") for name in part_names},
        )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """A part that did not run to its end proves nothing, and neither does a run in which all was skipped."""
        return {part.status for part in self.parts.values()} - {"skipped"} == {"passed"}

    def add_part(self, name: str, part: PartReport) -> None:
        self.parts[name] = part
        figures = self._figures()
        for figure in figures.values():
            # A median gap is zero where most tokens arrive together.
            if figure.baseline in figures and figure.value and figures[figure.baseline].value:
                ratio = figure.value / figures[figure.baseline].value
                is_rate = figure.unit.endswith("/s")
                figure.cost = round((1 / ratio if is_rate else ratio) - 1, 4)

    def write(self, path: Path) -> None:
        """The file is whole at every moment."""
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.tmp")
        draft.write_text(self.model_dump_json(indent=1) + "\n")
        draft.replace(path)

    def print_summary(self) -> None:
        self._print_failures()
        hardware = "A rehearsal on the CPU, whose figures say nothing of a GPU" if self.rehearsal_backend else self.gpu
        print(f"\n{hardware or 'No GPU'}; commit {self.commit or 'unknown'}; {self.seconds:.0f} s\n")
        print_header("figure", "measured", "aim on an H100", "cost")
        for name, figure in self._figures().items():
            aim = f"{figure.aim:,g}" if figure.aim else ""
            print_row(name, f"{figure.value:,.1f} {figure.unit}", aim, _format_cost(figure))
        print()
        print_header("part", "status", "seconds", "results")
        for name, part in self.parts.items():
            counts = Counter(result.status for result in part.results)
            results = ", ".join(f"{count} {status}" for status, count in counts.items())
            print_row(name, part.status, f"{part.seconds:.0f}", results)

    def _figures(self) -> dict[str, Figure]:
        results = [result for part in self.parts.values() for result in part.results]
        return {result.name: result.figure for result in results if result.figure}

    def _print_failures(self) -> None:
        failures = []
        for name, part in self.parts.items():
            failed = [(result.name, result.detail) for result in part.results if result.status == "failed"]
            failures += failed or ([(name, part.log_tail)] if part.status == "failed" else [])
        for name, detail in failures[:MAX_PRINTED_FAILURES]:
            last_line = (detail or "").strip().rpartition("\n")[2]
            print(f"failed: {name}\n    {last_line[:MAX_PRINTED_LINE_LENGTH]}")


def _format_cost(figure: Figure) -> str:
    if figure.cost is None:
        return ""
    aim = f"; aim {figure.cost_aim:+.0%}" if figure.cost_aim else ""
    return f"{figure.cost:+.0%} over {figure.baseline}{aim}"


def _commit() -> str | None:
    commit = None
    if Path(".git").exists():
        commit = _output_of("git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*")
    if commit is None and CARRIED_COMMIT_FILE.exists():
        commit = CARRIED_COMMIT_FILE.read_text().strip()
    return commit


def _gpu_property(name: str) -> str | None:
    """From nvidia-smi, because this process must outlive a driver that hangs, and so never opens the GPU."""
    first_visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    return _output_of("nvidia-smi", f"--id={first_visible}", f"--query-gpu={name}", "--format=csv,noheader")


def _package_version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _output_of(*command: str) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=COMMAND_SECONDS).strip()
    return None
