"""The parts of the check, in order of worth, and the seconds that each may take."""

from dataclasses import dataclass

TOTAL_SECONDS = 465  # of the 8 minutes; the rest is for ending the last part's processes
OVERRUN = 1.75  # A part may take this multiple of its budget, at the cost of the last parts.


@dataclass(frozen=True)
class Part:
    module: str  # run with a PartContext as its argument
    budget_seconds: int


# The budgets are arithmetic for an H100 with 16 cores, and not measurements. They assume a second of one core for each
# kernel that compiles, 20 s for a server to start from a warm Triton cache, and loads that run at their aims.
PARTS = {
    "ceilings": Part("benchmarks.gpu.ceilings", 10),  # importing torch and opening the GPU
    "kernels": Part("benchmarks.gpu.checks", 70),  # 10 s to collect, and 960 kernels over 16 cores
    "compile": Part("benchmarks.gpu.loads", 50),  # a start and 30 kernels, for all servers at once
    "dense": Part("benchmarks.gpu.loads", 60),  # a start, 33 s for Llama and 7 s for Qwen3
    "served": Part("benchmarks.gpu.checks", 90),  # 10 s to collect, and 56 servers of 23 s each over 16 cores
    "moe": Part("benchmarks.gpu.loads", 25),  # a start, and 3 streams of 1.3 s
    "quantized": Part("benchmarks.gpu.loads", 40),  # a start, 4 s for each Llama and 7 s for Qwen3
    "hybrid": Part("benchmarks.gpu.loads", 32),  # a start, and 4 s for each of 3 servers
    "dense-deterministic": Part("benchmarks.gpu.loads", 58),  # a start, and 15% more than 26 s and 7 s
    "moe-deterministic": Part("benchmarks.gpu.loads", 25),
}


def time_limit(name: str, chosen_names: list[str], total_seconds: float, seconds_left: float) -> float:
    """The chosen parts share the total by their budgets, so a part that runs alone may take all of it."""
    share = PARTS[name].budget_seconds / sum(PARTS[chosen].budget_seconds for chosen in chosen_names)
    return min(OVERRUN * share * total_seconds, seconds_left)
