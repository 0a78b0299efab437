"""Strike a real deployment with random, overlapping faults, and check the promises after each run.

RELIGHT_TEST_MINIO=/path/to/minio python -m tests.chaos [--faults 500] [--seed N] [--only KIND...]
"""

import argparse
import random
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.isolation import isolated


def main():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=500, help="how many in all")
    parser.add_argument("--per-run", type=int, default=100, help="how many strike one run")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="the first run's")
    parser.add_argument("--only", nargs="+", metavar="KIND", help="such as owner_paused")
    parser.add_argument("--workload", nargs="+", help="such as sweep. Default: each in turn")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with isolated():
        from relight.flows.console import quieten_prefect
        from tests.chaos.experiment import WORKLOADS
        from tests.chaos.faults import WEIGHTS
        from tests.chaos.storm import weather
        from tests.chaos.world import World

        kinds = {fault.__name__: fault for fault in WEIGHTS}
        if unknown := set(args.only or ()) - kinds.keys():
            parser.error(f"{min(unknown)} is no fault. Choose from: {', '.join(kinds)}")
        if unknown := set(names := args.workload or list(WORKLOADS)) - WORKLOADS.keys():
            parser.error(f"{min(unknown)} is no workload. Choose from: {', '.join(WORKLOADS)}")
        weights = {kinds[name]: WEIGHTS[kinds[name]] for name in args.only or kinds}
        quieten_prefect()
        counts, seed, failed = Counter(), args.seed, []
        with World() as world:
            while (left := args.faults - counts.total()) > 0 and not failed:
                print(f"seed {seed}: {(name := names[seed % len(names)])}")
                folder = Path(tempfile.mkdtemp())
                count = min(left, args.per_run)
                strikes, failed = weather(world, folder, WORKLOADS[name], seed, count, weights)
                counts.update(strike.kind for strike in strikes)
                print(f"seed {seed}: {name}, {len(strikes)} faults, {len(failed)} breaches")
                for breach in failed:
                    print(f"BROKEN {breach}")
                seed += 1
    for kind, count in sorted(counts.items()):
        print(f"{count:5} {kind.replace('_', ' ')}")
    print(f"{counts.total():5} faults in all, from seed {args.seed}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
