"""`tokenbus bench`: from its flags to its table and its files."""

import resource
import sys
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import uvloop
from cyclopts import Parameter
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tokenbus_cli.bench.figures import Result
from tokenbus_cli.bench.files import Files
from tokenbus_cli.bench.run import connect
from tokenbus_cli.bench.settings import AccessSettings, LoadSettings, RequestSettings, RoundSettings, check_timed_tokens
from tokenbus_cli.bench.table import print_result
from tokenbus_cli.bench.turns import take_turns
from tokenbus_common.errors import FatalError

INTERRUPTED = 130


def bench(
    servers: list[str],
    /,
    *,
    load: Annotated[LoadSettings, Parameter(name="*", group="Load")] = LoadSettings(),
    rounds: Annotated[RoundSettings, Parameter(name="*", group="Rounds")] = RoundSettings(),
    request: Annotated[RequestSettings, Parameter(name="*", group="Requests")] = RequestSettings(),
    access: Annotated[AccessSettings, Parameter(name="*", group="Servers")] = AccessSettings(),
    json: Annotated[Path | None, Parameter(group="Files")] = None,
    plot: Annotated[Path | None, Parameter(group="Files")] = None,
    title: Annotated[str | None, Parameter(group="Files")] = None,
) -> None:
    """Measure running servers, and compare them.

    Args:
        servers: Each a URL or NAME=URL: http:// or https:// for an OpenAI-compatible server, tcp:// for an SDK port.
        json: Write the figures and the method to this file.
        plot: Draw them in this .png, .svg or .pdf file. It needs matplotlib.
        title: The plot's title, such as the model and the machine.
    """
    targets, wording = access.servers(servers), request.wording()
    loads = {name: replace(each, token_ids=request.id_span()) for name, each in load.chosen().items()}
    check_timed_tokens(loads, turns=len(targets) * rounds.rounds)
    files = Files(json, plot, title)
    _allow_many_connections()
    console, results = Console(highlight=False), dict[str, Result]()
    console.width = console.width if console.is_terminal else 200
    about = {name: {"url": server.url, "model": server.model} for name, server in targets.items()}
    progress = _progress_bar()

    def report(name: str, result: Result) -> None:
        results[name] = result
        progress.stop()
        print_result(console, name, result)
        progress.start()

    async def measure() -> None:
        async with AsyncExitStack() as stack:
            drivers = {}
            for name, server in targets.items():
                drivers[name] = await stack.enter_async_context(connect(server, wording, rounds.timeout))
                about[name]["model"] = drivers[name].caller.model
            await take_turns(drivers, loads, rounds, progress, report)

    with suppress(KeyboardInterrupt), progress:
        uvloop.run(measure())
    complete = len(results) == len(loads)
    if results:
        files.write({"servers": about, **dict(rounds), **asdict(wording), "complete": complete}, results)
    if not complete:
        print(f"tokenbus: interrupted after {len(results)} of {len(loads)} loads", file=sys.stderr)
        sys.exit(INTERRUPTED)
    figures = [each for result in results.values() for each in result.servers.values()]
    if bad := sum(each.failed + each.wrong_length for each in figures):
        raise FatalError(f"{bad:,} requests failed or had the wrong length, and are not in the figures")


def _progress_bar() -> Progress:
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    console, quiet = Console(stderr=True), not sys.stderr.isatty()
    # Drawing takes the cores that are being measured.
    return Progress(
        *columns, console=console, disable=quiet, transient=True, refresh_per_second=2, redirect_stdout=False
    )


def _allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # then the requests beyond the limit fail, and say so
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
