"""The JSON file and the plot. Their paths are checked before the run, which may take an hour."""

import json
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenbus_cli.bench.figures import Result
from tokenbus_cli.output_paths import is_writable
from tokenbus_common.errors import FatalError

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
MAX_TITLE_LENGTH = 100


@dataclass(frozen=True)
class OutputFiles:
    json: Path | None
    plot: Path | None
    title: str | None

    def __post_init__(self) -> None:
        for flag, path in (("--json", self.json), ("--plot", self.plot)):
            if path and not is_writable(path):
                raise FatalError(f"{flag} {path}: cannot write a file there")
        if self.title is not None and (not self.plot or len(self.title) > MAX_TITLE_LENGTH):
            raise FatalError(f"--title is for a --plot, and has up to {MAX_TITLE_LENGTH} characters")
        if self.plot and self.plot == self.json:
            raise FatalError("--json and --plot name one file")
        if self.plot and self.plot.suffix.lower() not in PLOT_SUFFIXES:
            raise FatalError(f"--plot {self.plot}: the name must end in one of {', '.join(PLOT_SUFFIXES)}")
        if self.plot and not find_spec("matplotlib"):
            raise FatalError("--plot needs matplotlib, which is tokenbus's `plot` extra: pip install matplotlib")

    def write(self, method: dict[str, Any], results: dict[str, Result]) -> None:
        try:
            if self.json:
                loads = {name: asdict(result) for name, result in results.items()}
                self.json.write_text(json.dumps({**method, "loads": loads}, indent=2) + "\n")
            if self.plot:
                from tokenbus_cli.bench.report.plot import write_plot  # matplotlib is an extra

                write_plot(self.plot, results, self.title)
        except OSError as error:
            raise FatalError(f"cannot write the results: {error}") from None
