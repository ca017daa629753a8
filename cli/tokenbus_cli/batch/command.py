"""`tokenbus run-batch`: from its flags to its exit status."""

import os
import signal
import sqlite3
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from types import FrameType
from typing import Annotated, Any

import uvloop
from cyclopts import Parameter

from tokenbus import launch
from tokenbus_cli.batch.input_file import read_rows
from tokenbus_cli.batch.output_file import OutputFile, Result
from tokenbus_cli.batch.pipeline import send_all
from tokenbus_cli.batch.plan import Plan
from tokenbus_cli.batch.progress import JobProgress, notify
from tokenbus_cli.batch.settings import SendSettings
from tokenbus_cli.flags import ModelFlags, ReplicaFlags, SharedFlags, WorkerFlags, flag_name
from tokenbus_common.errors import FatalError
from tokenbus_common.machine import raise_open_file_limit
from tokenbus_common.settings import ModelSettings, Replicas, SharedSettings, WorkerSettings

EXIT_FAILED_ROWS = 3
EXIT_INTERRUPTED = 130
NUM_SPARE_FILES = 64  # beside one for each open request


def run_batch(
    file: Path,
    /,
    *,
    output: Path,
    retry_failed: bool = False,
    send: Annotated[SendSettings, Parameter(name="*", group="Requests")] = SendSettings(),
    model: Annotated[str | None, Parameter(group="Model")] = None,
    model_settings: ModelFlags = ModelSettings(),
    trust_remote_code: Annotated[bool, Parameter(group="Model")] = False,
    replicas: ReplicaFlags = Replicas(),
    worker: WorkerFlags = WorkerSettings(),
    shared: SharedFlags = SharedSettings(),
) -> None:
    """Run a file of requests, on a running server (--url) or on a private one (--model).

    Args:
        file: The requests, in the JSON Lines format of OpenAI's Batch API.
        output: The file that each result is appended to. Rows that have a result there are skipped.
        retry_failed: Remove the failed rows from the output first, so that they run again.
        model: A Hugging Face Hub id or a folder, to serve for this run alone.
        trust_remote_code: Run the Python code that comes with the model.
    """
    server_flags: dict[str, Any] = {"trust_remote_code": True} if trust_remote_code else {}
    for group in (model_settings, replicas, worker, shared):
        server_flags |= group.model_dump(exclude_unset=True)
    _check_server_choice(send, model, server_flags)
    _check_files(file, output)
    max_concurrency = min(send.max_concurrency, max(1, raise_open_file_limit() - NUM_SPARE_FILES))
    if max_concurrency < send.max_concurrency:
        notify(f"`ulimit -n` allows only {max_concurrency} open requests")
        send = send.model_copy(update={"max_concurrency": max_concurrency})
    signal.signal(signal.SIGTERM, _interrupt)

    try:
        with closing(OutputFile(output)) as output_file, closing(Plan()) as plan:
            plan.add_results(output_file.recover(drop_failed=retry_failed))
            plan.add_rows(read_rows(file))
            _check_plan(plan, file)
            num_failed = _run(plan, output_file, send, model, server_flags)
    except KeyboardInterrupt:
        notify("interrupted; the same command goes on from here")
        sys.exit(EXIT_INTERRUPTED)
    except sqlite3.OperationalError as error:
        raise FatalError(f"cannot keep the rows in a temporary file; TMPDIR chooses its folder: {error}") from None
    if num_failed:
        notify("--retry-failed runs the failed rows again")
        sys.exit(EXIT_FAILED_ROWS)


def _interrupt(signal_number: int, frame: FrameType | None) -> None:
    """Does what Ctrl-C does. A script's background job ignores SIGINT, and must stop all the same."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler):
        raise KeyboardInterrupt
    handler(signal_number, frame)


def _run(
    plan: Plan, output_file: OutputFile, send: SendSettings, model: str | None, server_flags: dict[str, Any]
) -> int:
    """Returns the number of failed rows."""
    progress = JobProgress(plan.counts)

    def on_result(result: Result) -> None:
        output_file.append(result)
        progress.record(result)

    with ExitStack() as stack:
        stack.callback(lambda: notify(progress.summary()))
        for line in plan.invalid_lines():
            on_result(Result.of_invalid_line(line))
        if plan.counts.num_to_send:
            if model:
                notify(f"starting a server for {model}")
                server = stack.enter_context(launch(model, **server_flags))
                send = send.model_copy(update={"url": server.url, "api_key": server.api_key})
            with progress:
                uvloop.run(send_all(plan.requests(), send, on_result, notify))
    return progress.num_failed


def _check_server_choice(send: SendSettings, model: str | None, server_flags: dict[str, Any]) -> None:
    if bool(send.url) == bool(model):
        raise FatalError("give either --url, for a running server, or --model, to start one")
    if send.api_key and not (send.api_key.isascii() and send.api_key.isprintable()):
        raise FatalError("--api-key must be printable ASCII")
    # This is no error, since variables that are meant for `tokenbus serve` set these flags too.
    if send.url and server_flags:
        notify(f"these flags have no effect with --url: {' '.join(map(flag_name, sorted(server_flags)))}")
    if model and send.api_key:
        notify("--api-key has no effect with --model, whose server has a key of its own")


def _check_files(file: Path, output: Path) -> None:
    """Runs before the output is created or changed."""
    try:
        file.stat()
    except OSError as error:
        raise FatalError(f"cannot read {file}: {error.strerror}") from None
    if os.path.isfile(output) and file.samefile(output):
        raise FatalError("--output must not be the input file")


def _check_plan(plan: Plan, file: Path) -> None:
    counts = plan.counts
    if plan.first_invalid_line and not counts.num_valid:
        raise FatalError(f"{file} has no request in OpenAI's batch format; {plan.first_invalid_line.message}")
    if counts.num_changed:
        notify(
            f"{counts.num_changed:,} rows have changed since their results were written, and are skipped all the same; "
            "to run them, remove those results or choose another --output"
        )
