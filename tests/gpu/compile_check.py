"""`make gpu-compile-check`: serve every case on every stand-in card, and compile and inspect all that was launched.

Run it as `python -m tests.gpu.compile_check`, with Triton's interpreter off. Triton's cache makes a second run short.
"""

import argparse
import importlib
import logging
import multiprocessing
import pkgutil
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch

import structlog

from tests.gpu.cases import CASES
from tests.gpu.kernel_faults import find_faults
from tests.gpu.serving import serve_case
from tests.gpu.stand_in import CARDS
from tokenbus_common.machine import cores
from tokenbus_worker.backends import triton as triton_backend


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="*", help=f"a glob over {', '.join(CASES)}")
    parser.add_argument("--kernel", default="*", help="a glob over kernels as they are printed, such as 'norm*'")
    parser.add_argument("--card", type=int, action="append", choices=CARDS, help="a compute capability; repeatable")
    parser.add_argument("--waves", type=int, default=40, help="how many batches of random sizes a case serves")
    parser.add_argument("--jobs", type=int, default=cores(), help="the number of processes")
    parser.add_argument("--no-compile", action="store_true", help="only serve the cases, and count their kernels")
    return parser.parse_args(argv)


def serve(case_name, capability, num_waves):
    """Returns the faults in serving, and the kernels that were launched."""
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))
    try:
        served = serve_case(CASES[case_name], capability, num_waves)
    except Exception:  # The other cases are still worth checking.
        return [traceback.format_exc(limit=-6)], []
    return [f"{kernel} compiles after the warm-up" for kernel in served.late_kernels], served.kernels


def compile_and_inspect(kernel, case):
    try:
        faults = find_faults(kernel.compile(), CARDS[kernel.target.arch], case.needs_tensor_cores)
    except Exception as error:  # Triton and ptxas raise many types.
        faults = [f"does not compile: {error}"]
    return [f"{kernel.describe()} {fault}" for fault in faults]


def backend_kernel_names():
    module_infos = pkgutil.walk_packages(triton_backend.__path__, f"{triton_backend.__name__}.")
    modules = [importlib.import_module(module_info.name) for module_info in module_infos]
    return {name for module in modules for name in vars(module) if name.endswith("_kernel") and name[0] != "_"}


def check(arguments, pool):
    """Yields the faults as they are found. A kernel that several cases launch is listed under the first."""
    case_names = [name for name in CASES if fnmatch(name, arguments.model)]
    runs = {
        (case_name, capability): pool.submit(serve, case_name, capability, arguments.waves)
        for capability in arguments.card or CARDS
        for case_name in case_names
    }
    distinct_kernels = {}
    for (case_name, capability), run in runs.items():
        faults, kernels = run.result()
        yield from (f"sm_{capability} {case_name}: {fault}" for fault in faults)
        for kernel in kernels:
            if fnmatch(kernel.describe(), arguments.kernel):
                key = (kernel.source.hash(), kernel.target, str(kernel.options))
                distinct_kernels.setdefault(key, (case_name, kernel))
    print(f"{len(runs)} runs launch {len(distinct_kernels)} distinct kernels", flush=True)
    if not distinct_kernels:
        yield "no kernel matches --model and --kernel"
    if arguments.model == arguments.kernel == "*":
        launched_names = {kernel.name for _, kernel in distinct_kernels.values()}
        yield from (f"no case launches {name}" for name in sorted(backend_kernel_names() - launched_names))
    if arguments.no_compile:
        return
    builds = [
        (f"sm_{kernel.target.arch} {case_name}", pool.submit(compile_and_inspect, kernel, CASES[case_name]))
        for case_name, kernel in distinct_kernels.values()
    ]
    for run_name, build in builds:
        yield from (f"{run_name}: {fault}" for fault in build.result())


def main(argv):
    arguments = parse_arguments(argv)
    num_faults = 0
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for fault in check(arguments, pool):
            print(fault, flush=True)
            num_faults += 1
    print(f"{num_faults} faults")
    return 1 if num_faults else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
