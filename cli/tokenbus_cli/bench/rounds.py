"""Servers take turns on the same requests, so that their ratios hold on a machine whose speed drifts."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from rich.markup import escape
from rich.progress import Progress

from tokenbus_cli.bench.figures import Result, summarize
from tokenbus_cli.bench.load import Job, Load
from tokenbus_cli.bench.run import LoadGenerator, Run
from tokenbus_cli.bench.settings import RoundSettings
from tokenbus_common.errors import FatalError

# These requests precede every turn, since an idle server may be paged out.
WARM_UP = Load(requests=2, concurrency=2, prompt_tokens=(16, 16), reply_tokens=(8, 8))


async def run_rounds(
    generators: dict[str, LoadGenerator],
    loads: dict[str, Load],
    settings: RoundSettings,
    progress: Progress,
    report: Callable[[str, Result], None],
) -> None:
    """Run every load on every server. `report` gets each load's name and result as soon as that load is done."""
    round_numbers = range(-settings.warm_up_rounds, settings.rounds)  # the negative ones are not counted
    num_requests = len(round_numbers) * len(generators) * sum(load.requests for load in loads.values())
    bar = progress.add_task("warming up", total=num_requests)
    await _check_servers(generators, _warm_up_jobs(next(iter(loads.values())), f"{settings.seed}"))
    for name, load in loads.items():
        runs: dict[str, list[Run]] = {server: [] for server in generators}
        warm_up_concurrency = min(WARM_UP.requests, load.concurrency or WARM_UP.requests)
        for number in round_numbers:
            seed = f"{settings.seed} {name} {number}"
            jobs = load.jobs(random.Random(None if settings.seed is None else seed))
            stage = f"round {number + 1} of {settings.rounds}" if number >= 0 else "warming up"
            for server, generator in generators.items():
                progress.update(bar, description=f"{name}, {stage}: {escape(server)}")
                await generator.run(_warm_up_jobs(load, seed), warm_up_concurrency)
                run = await generator.run(jobs, load.concurrency, on_done=partial(progress.advance, bar))
                if number >= 0:
                    runs[server].append(run)
        report(name, summarize(load, runs))


async def _check_servers(generators: dict[str, LoadGenerator], jobs: list[Job]) -> None:
    for server, generator in generators.items():
        run = await generator.run(jobs, concurrency=1)
        if run.failed == len(jobs):
            raise FatalError(f"{server} fails the warm-up: {next(iter(run.problems))}")


def _warm_up_jobs(load: Load, seed: str) -> list[Job]:
    return replace(WARM_UP, token_ids=load.token_ids).jobs(random.Random(f"waking {seed}"))
