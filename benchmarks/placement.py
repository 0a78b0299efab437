"""How long planning takes. Run it with `python -m benchmarks.placement`."""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from relight.runtime.cluster.group.placement import Node, Resources, capacity, place

RESULT = Path("build/bench/placement.json")
WORKER = {"CPU": 4.0, "GPU": 1.0}


def cluster(size: int) -> list[Node]:
    shapes = [{"CPU": 32.0 + 8 * (n % 5), "GPU": 4.0 + 4 * (n % 2)} for n in range(size)]
    return [Node(f"node-{n}", shape, shape, kept=n % 3) for n, shape in enumerate(shapes)]


def jobs(workers: int) -> dict[str, list[Resources]]:
    return {
        "equal": [WORKER] * workers,
        "large rank 0": [{**WORKER, "CPU": 16.0}, *[WORKER] * (workers - 1)],
        "seven kinds, interleaved": [{**WORKER, "CPU": 1.0 + r % 7} for r in range(workers)],
        "too many": [WORKER] * (2 * workers),
    }


def cpu_s(call: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        started = time.process_time()
        call()
        times.append(time.process_time() - started)
    return round(sorted(times)[1], 4)


def main() -> None:
    rows = [
        {
            "job": name,
            "workers": len(demands),
            "nodes": size,
            "place_s": cpu_s(partial(place, demands, cluster(size))),
            "capacity_s": cpu_s(partial(capacity, demands, cluster(size))),
        }
        for size in (20, 200)
        for name, demands in jobs(5 * size).items()
    ]
    RESULT.parent.mkdir(parents=True, exist_ok=True)
    RESULT.write_text(json.dumps(rows, indent=2))
    print(*map(json.dumps, rows), sep="\n")


if __name__ == "__main__":
    main()
