"""Servers taking turns on the same requests, so that their ratios hold on a machine whose speed drifts."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from rich.markup import escape
from rich.progress import Progress

from tokenbus_cli.bench.figures import Result, summarize
from tokenbus_cli.bench.load import Job, Load
from tokenbus_cli.bench.run import Driver, Run
from tokenbus_cli.bench.settings import RoundSettings
from tokenbus_common.errors import FatalError

WAKING = Load(2, 2, (16, 16), (8, 8))  # an idle server may be paged out


async def take_turns(
    drivers: dict[str, Driver],
    loads: dict[str, Load],
    settings: RoundSettings,
    progress: Progress,
    report: Callable[[str, Result], None],
) -> None:
    numbers = range(-settings.warm_up_rounds, settings.rounds)
    bar = progress.add_task("warming up", total=len(numbers) * len(drivers) * sum(e.requests for e in loads.values()))
    for server, driver in drivers.items():
        run = await driver.run(_waking(next(iter(loads.values())), f"{settings.seed}"), 1)
        if run.failed == WAKING.requests:
            raise FatalError(f"{server} fails the warm-up: {next(iter(run.problems))}")
    for name, load in loads.items():
        runs: dict[str, list[Run]] = {server: [] for server in drivers}
        for number in numbers:
            seed = f"{settings.seed} {name} {number}"
            jobs = load.jobs(random.Random(None if settings.seed is None else seed))
            stage = f"round {number + 1} of {settings.rounds}" if number >= 0 else "warming up"
            for server, driver in drivers.items():
                progress.update(bar, description=f"{name}, {stage}: {escape(server)}")
                await driver.run(_waking(load, seed), min(WAKING.requests, load.concurrency or WAKING.requests))
                run = await driver.run(jobs, load.concurrency, partial(progress.advance, bar))
                if number >= 0:
                    runs[server].append(run)
        report(name, summarize(load, runs))


def _waking(load: Load, seed: str) -> list[Job]:
    return replace(WAKING, token_ids=load.token_ids).jobs(random.Random(f"waking {seed}"))
