"""The parts that start servers with random weights: `compile`, and those that time loads through the whole pipeline."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.gpu.deployments import DEPLOYMENTS, Deployment, Timing
from benchmarks.gpu.results import MAX_DETAIL_LENGTH, Figure, PartContext, Result
from benchmarks.server import Server, serving
from tokenbus_common.errors import FatalError


def choose_deployments(context: PartContext) -> list[Deployment]:
    """The part's servers, with the timings that match.

    `compile` has a shallow copy of every server, with no timings. A worker compiles one kernel at a time, so starting
    them all together fills Triton's cache on as many cores.
    """
    is_compile = context.part == "compile"
    parts = list(DEPLOYMENTS) if is_compile else [context.part]
    chosen = []
    for deployment in (deployment for part in parts for deployment in DEPLOYMENTS[part]):
        timings = [timing for timing in deployment.timings if context.pattern.search(deployment.result_name(timing))]
        if timings:
            chosen.append(
                replace(deployment.shallow(), timings=()) if is_compile else replace(deployment, timings=tuple(timings))
            )
    return [deployment.tiny() for deployment in chosen] if context.rehearsal_backend else chosen


def start_server(deployment: Deployment, context: PartContext, stack: ExitStack) -> Server | None:
    """Records the start as a result. `stack` stops the server."""
    name = f"{deployment.name}/start"
    folder = context.folder / deployment.name
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(deployment.shape))
    log = stack.enter_context(_log_file(deployment, context).open("w"))
    start_time = time.monotonic()
    try:
        server = stack.enter_context(serving(str(folder), deployment.flags(context.rehearsal_backend), stderr=log))
    except SystemExit:
        context.record(Result(name=name, status="failed", detail=_log_tail(deployment, context)))
        return None
    context.record(Result(name=name, status="passed", seconds=round(time.monotonic() - start_time, 1)))
    return server


def time_load(deployment: Deployment, timing: Timing, server: Server, context: PartContext) -> Result:
    name = deployment.result_name(timing)
    start_time = time.monotonic()
    try:
        samples = timing.workload.measure(server.http_url)
    except FatalError as error:
        return Result(name=name, status="failed", detail=f"{_log_tail(deployment, context)}{error}")
    figure = Figure(
        value=median(samples),
        unit=timing.workload.unit,
        samples=samples,
        aim=timing.aim,
        baseline=timing.baseline,
        cost_aim=timing.cost_aim,
    )
    return Result(name=name, status="passed", seconds=round(time.monotonic() - start_time, 1), figure=figure)


def _log_file(deployment: Deployment, context: PartContext) -> Path:
    return context.folder / f"{deployment.name}.log"


def _log_tail(deployment: Deployment, context: PartContext) -> str:
    return _log_file(deployment, context).read_text(errors="replace")[-MAX_DETAIL_LENGTH:]


def main() -> None:
    context = PartContext.from_command_line()
    deployments = choose_deployments(context)
    for deployment in deployments:
        for name in (f"{deployment.name}/start", *map(deployment.result_name, deployment.timings)):
            context.record(Result(name=name, status="not run"))

    stacks = [ExitStack() for _ in deployments]
    with ThreadPoolExecutor(max(1, len(deployments))) as threads:
        try:
            servers = list(threads.map(start_server, deployments, [context] * len(deployments), stacks))
            # All servers have started, and only one gets requests at a time, so the GPU is otherwise idle.
            for deployment, server in zip(deployments, servers, strict=True):
                if server:
                    for timing in deployment.timings:
                        context.record(time_load(deployment, timing, server, context))
        finally:
            list(threads.map(ExitStack.close, stacks))


if __name__ == "__main__":
    main()
