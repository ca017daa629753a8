"""`tokenbus bench`: from its flags to its table and its files."""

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
from tokenbus_cli.bench.report.files import OutputFiles
from tokenbus_cli.bench.report.table import print_result
from tokenbus_cli.bench.rounds import run_rounds
from tokenbus_cli.bench.run import connect
from tokenbus_cli.bench.settings import AccessSettings, LoadSettings, RequestSettings, RoundSettings, check_timed_tokens
from tokenbus_common.errors import FatalError
from tokenbus_common.machine import raise_open_file_limit

EXIT_INTERRUPTED = 130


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
    targets = access.servers(servers)
    wording = request.wording()
    loads = {name: replace(chosen, token_ids=request.token_id_span()) for name, chosen in load.chosen().items()}
    check_timed_tokens(loads, num_turns=len(targets) * rounds.rounds)
    files = OutputFiles(json, plot, title)
    raise_open_file_limit()
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 200
    progress = _progress_bar()
    server_facts = {name: {"url": server.url, "model": server.model} for name, server in targets.items()}
    results: dict[str, Result] = {}

    def report(name: str, result: Result) -> None:
        results[name] = result
        progress.stop()
        print_result(console, name, result)
        progress.start()

    async def measure() -> None:
        async with AsyncExitStack() as stack:
            generators = {}
            for name, server in targets.items():
                generators[name] = await stack.enter_async_context(connect(server, wording, rounds.timeout))
                server_facts[name]["model"] = generators[name].client.model
            await run_rounds(generators, loads, rounds, progress, report)

    with suppress(KeyboardInterrupt), progress:
        uvloop.run(measure())
    is_complete = len(results) == len(loads)
    if results:
        method = {"servers": server_facts, **dict(rounds), **asdict(wording), "complete": is_complete}
        files.write(method, results)
    if not is_complete:
        print(f"tokenbus: interrupted after {len(results)} of {len(loads)} loads", file=sys.stderr)
        sys.exit(EXIT_INTERRUPTED)
    if num_bad := sum(result.num_bad_replies for result in results.values()):
        raise FatalError(f"{num_bad:,} requests failed or had the wrong length, and are not in the figures")


def _progress_bar() -> Progress:
    return Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        transient=True,
        refresh_per_second=2,  # drawing takes time from the cores that are being measured
        redirect_stdout=False,
    )
