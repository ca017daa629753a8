"""What a run shows on standard error: a bar on a terminal, a line now and then in a log, and a summary."""

import sys
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from tokenbus_cli.batch.output_file import Result
from tokenbus_cli.batch.plan import Counts

LOG_INTERVAL_SECONDS = 30.0


def notify(message: str) -> None:
    print(f"tokenbus: {message}", file=sys.stderr)


class JobProgress:
    """Counts the results, those of earlier runs included. The bar shows for the length of a `with` block."""

    def __init__(self, counts: Counts) -> None:
        self.num_done = counts.num_done
        self.num_failed = counts.num_failed
        self._counts = counts
        self._num_output_tokens = 0
        self._started_at = time.monotonic()
        self._logged_at = self._started_at
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}"),
            console=Console(stderr=True),
            disable=not sys.stderr.isatty(),
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=counts.num_rows, completed=counts.num_done)

    def __enter__(self) -> Self:
        self._started_at = time.monotonic()
        self._logged_at = self._started_at
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def record(self, result: Result) -> None:
        self.num_done += 1
        if result.has_failed:
            self.num_failed += 1
            if self.num_failed == self._counts.num_failed + 1:
                notify(f"the first failure: {result.describe_failure()}")
        match result.response:
            case {"body": {"usage": {"completion_tokens": int(num_tokens)} | {"output_tokens": int(num_tokens)}}}:
                self._num_output_tokens += num_tokens

        now = time.monotonic()
        if not self._bar.disable:
            description = f"{self.num_failed:,} failed, {self._rate()}"
            self._bar.update(self._task, completed=self.num_done, description=description)
        elif now - self._logged_at >= LOG_INTERVAL_SECONDS:
            self._logged_at = now
            notify(f"{self.summary()}; {self._rate()}")

    def summary(self) -> str:
        summary = f"{self.num_done:,} of {self._counts.num_rows:,} rows are done"
        if self._counts.num_done:
            summary += f" ({self._counts.num_done:,} by earlier runs)"
        if self.num_failed:
            summary += f", of which {self.num_failed:,} failed"
        return summary

    def _rate(self) -> str:
        seconds = time.monotonic() - self._started_at
        return f"{self._num_output_tokens / seconds:,.0f} output tokens/s"
