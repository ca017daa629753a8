"""Compare running servers on five loads: python -m benchmarks.compare tokenbus=http://127.0.0.1:8000 other=URL

The servers take turns on the same requests, round after round. The ratio is the median, over the rounds, of the
first server's speed to the best of the others', so it holds up on a machine whose speed drifts.
"""

import argparse
import random
from statistics import median

from benchmarks.load import Load, run_jobs

LOADS = {
    "solo": Load(2, 1, (32, 32), (128, 128)),
    "few": Load(8, 4, (32, 96), (64, 128)),
    "crowd": Load(32, 16, (32, 128), (32, 128)),
    "prefix": Load(16, 8, (16, 48), (32, 64), common_prefix=768),
    "long": Load(1, 1, (2048, 2048), (64, 64)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    servers, rng = dict(server.split("=", 1) for server in options.servers), random.Random()
    print("| load |", *(f"{name}, tokens/s |" for name in servers), "ratio |")
    print("|---" * (len(servers) + 2) + "|")
    for name in options.loads:
        load, rounds = LOADS[name], []
        for _ in range(options.rounds):
            jobs, speeds = load.jobs(rng), []
            for url in servers.values():
                run_jobs(url, Load(1, 1, (16, 16), (8, 8)).jobs(rng), 1)  # to wake it
                speeds.append(run_jobs(url, jobs, load.concurrency).tokens_per_second)
            rounds.append(speeds)
        ratio = f"{median(first / max(rest) for first, *rest in rounds):.2f}" if len(servers) > 1 else ""
        print(f"| {name} |", *(f"{median(each):.1f} |" for each in zip(*rounds, strict=True)), f"{ratio} |", flush=True)


if __name__ == "__main__":
    main()
