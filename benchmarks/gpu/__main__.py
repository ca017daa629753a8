"""Run the GPU path's tests and timed loads, write one JSON report, and print a short table."""

import argparse
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.parts import PARTS, TOTAL_SECONDS, Part, time_limit
from benchmarks.gpu.process import run_in_session
from benchmarks.gpu.report import PartReport, Report
from benchmarks.gpu.results import PartContext

LOG_TAIL_LENGTH = 6000
MAX_JOBS = 16  # Each holds a CUDA context, and so does its server.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("build/gpu-report.json"))
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS), help="default: all")
    parser.add_argument("--match", type=re.compile, default="", help="only tests and loads whose names match this")
    parser.add_argument("--rehearse", choices=["triton", "cpu"], help="run tiny shapes on the CPU, on this backend")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, MAX_JOBS), help="tests at once")
    parser.add_argument("--seconds", type=float, default=TOTAL_SECONDS, help="the time limit of the whole run")
    parser.add_argument("--started", type=float, default=time.time(), help="the Unix time from which that counts")
    return parser.parse_args()


def run_part(part: Part, context: PartContext, seconds: float) -> PartReport:
    """Each part is a process of its own, so that one that hangs or breaks its CUDA context costs no other."""
    start_time = time.monotonic()
    log_file = context.folder / "log"
    command = [sys.executable, "-u", "-m", part.module, context.model_dump_json()]
    env = os.environ | {"TMPDIR": str(context.folder)}  # A process that is killed cannot remove its own files.
    if context.rehearsal_backend:
        env |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    exit_status = run_in_session(command, env, log_file, seconds)
    return PartReport.of(
        exit_status,
        context.read_results(),
        seconds=time.monotonic() - start_time,
        log_tail=log_file.read_text(errors="replace")[-LOG_TAIL_LENGTH:],
    )


def run_parts(arguments: argparse.Namespace, report: Report) -> None:
    for name in report.parts:
        seconds_left = arguments.started + arguments.seconds - time.time()
        seconds = time_limit(name, list(report.parts), arguments.seconds, seconds_left)
        if seconds <= 0:
            return
        print(f"{name}: at most {seconds:.0f} s", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            context = PartContext(
                part=name,
                folder=Path(folder),
                pattern=arguments.match,
                num_jobs=arguments.jobs,
                rehearsal_backend=arguments.rehearse,
            )
            report.add_part(name, run_part(PARTS[name], context, seconds))
        report.seconds = round(time.time() - arguments.started, 1)
        report.write(arguments.report)


def main() -> None:
    arguments = parse_arguments()
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)  # so that the running part is ended too
    report = Report.begin(arguments.parts, arguments.match.pattern, arguments.rehearse)
    report.write(arguments.report)
    try:
        run_parts(arguments, report)
    finally:
        report.print_summary()
        print(f"The report is {arguments.report}.")
    sys.exit(0 if report.passed else 1)


if __name__ == "__main__":
    main()
