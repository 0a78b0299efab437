"""Tries many generated programs. Of every 20 seeds, two run on two ranks and one on three."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

from tests.training.programs.hunt import Findings, hunt
from tests.training.ranks import attempt, on_ranks

RANKS = {9: 2, 18: 2, 19: 3}
ROUND = 200
"""How many seeds are tried between two lines of progress."""


def main():
    parser = argparse.ArgumentParser("python -m tests.training.programs", description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--reduce", action="store_true", help="drop the habits that play no part")
    options = parser.parse_args()
    torch.set_num_threads(1)
    seeds, findings = range(options.first, options.first + options.count), Findings()
    for start in range(0, len(seeds), ROUND):
        for ranks in (1, 2, 3):
            share = [seed for seed in seeds[start:][:ROUND] if RANKS.get(seed % 20, 1) == ranks]
            if share:
                found = _on(ranks, partial(hunt, share, options.reduce))
                findings.add(found)
                print(found, end="\n\n" if found.failures else "", flush=True)
        print(f"up to seed {seeds[start:][:ROUND][-1]}: {dict(findings.counts)}", flush=True)
    for outcome, count in sorted(findings.counts.items()):
        print(f"{count:6} {outcome}")
    print(f"{len(findings.failures)} of {len(seeds)} programs failed", *sorted(findings.failures))
    return bool(findings.failures)


def _on(ranks, function):
    with tempfile.TemporaryDirectory() as folder:
        if ranks == 1:
            return attempt(function, Path(folder))[0]
        return on_ranks(function, Path(folder), ranks, deadline_s=1800)[0]


if __name__ == "__main__":
    sys.exit(main())
