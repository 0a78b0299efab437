"""Compares a killed run of each program with its unbroken run, and reduces those that differ."""

import logging
import random
import re
import tempfile
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from relight.errors import RelightError
from relight.training.session import current
from tests.training.programs.attempts import FAULTS, Kill, Run, compiled, on_all_ranks
from tests.training.programs.source import Program

KILLS = 3
TRIES = 8
"""How many sets of kills a plainer program gets, in which to fail too."""


@dataclass
class Findings:
    counts: Counter = field(default_factory=Counter)
    failures: dict[int, str] = field(default_factory=dict)

    def add(self, other):
        self.counts += other.counts
        self.failures |= other.failures

    def __str__(self):
        return "\n\n".join(self.failures.values())


@dataclass(frozen=True)
class Verdict:
    outcome: str
    failure: str = ""
    resumes: tuple[str, ...] = ()


def hunt(seeds, reduces=False):
    """Try each seed's program on the ranks of the current group. Every rank calls this."""
    findings = Findings()
    with warnings.catch_warnings(action="ignore"), _silenced():
        for seed in seeds:
            program = Program.from_seed(seed, current().context.world_size)
            verdict = judge(program)
            findings.counts.update([verdict.outcome])
            findings.counts.update(f"resumes from {each}" for each in verdict.resumes)
            if verdict.failure:
                if reduces:
                    program, verdict = reduced(program, verdict)
                findings.failures[seed] = _report(program, verdict)
    return findings


def judge(program, tries=1):
    """The verdict on the first set of kills that fails, or else on the last set."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        code, unbroken = compiled(program.text, folder / "program.py"), Run(folder / "unbroken")
        try:
            points = unbroken.attempt(code).points
        except Exception:
            return Verdict("failed unbroken", traceback.format_exc(-4))
        expected = unbroken.results()
        for number in range(tries):
            pick = random.Random(f"{program.seed}/{number}")
            run = Run(folder / str(number), pick.choice([0, 0, 1, 2, 3, 5]), pick.choice([0, 1, 2]))
            verdicts = on_all_ranks(_killed(program, code, run, pick, points, expected))
            verdict = max(verdicts, key=lambda each: bool(each.failure))
            if verdict.failure:
                break
        return verdict


def reduced(program, verdict):
    """The plainest program that was found to fail in the same way, and its verdict."""
    for index in reversed(range(len(program.habits))):
        if (plainer := program.plainer(index)) != program:
            theirs = judge(plainer, TRIES)
            if theirs.outcome == verdict.outcome:
                program, verdict = plainer, theirs
    return program, verdict


def _killed(program, code, run, pick, points, expected):
    """Kill the run, let it end, and judge it. An unbroken run passes `points` kill points."""

    def verdict(outcome, failure=""):
        story = [f"saves every {run.save_every} steps", *run.story, failure]
        return Verdict(outcome, failure and "\n".join(story), tuple(run.resumes))

    try:
        for _ in range(KILLS):
            point, fault = pick.randrange(points), pick.choice(FAULTS)
            patience = points - 1 - point if fault.startswith("peer") else 0
            kill = Kill(
                point, fault, pick.randrange(program.ranks), pick.choice([0, patience, patience])
            )
            if not run.attempt(code, kill).was_killed:
                break
            points = max(points - point, points // 4, 1)
        else:
            run.attempt(code)
    except RelightError as error:
        if habit := _excusing(program, "refusal", str(error)):
            return verdict(f"refused: {habit.name}")
        return verdict("refused without cause", f"{type(error).__name__}: {error}")
    except Exception:
        return verdict("raised", traceback.format_exc(-4))
    if not run.story:
        return verdict("never killed", "the run ended before its first kill")
    said = [each for theirs in on_all_ranks(run.problems) for each in theirs]
    if problems := [each for each in said if not _excusing(program, "doubt", each)]:
        excuses = [_excusing(program, "problem", each) for each in problems]
        if all(excuses):
            return verdict(f"said to be not exact: {excuses[0].name}")
        return verdict("said to be not exact without cause", problems[excuses.index(None)])
    found = run.results()
    if names := sorted(k for k in expected | found if expected.get(k) != found.get(k)):
        first, rank = names[0], current().context.rank
        values = f"{first} is {found.get(first)!s:.200}\ninstead of {expected.get(first)!s:.200}"
        return verdict("differs", f"on rank {rank}, these differ: {', '.join(names)}\n{values}")
    return verdict("exact, with a doubt" if said else "exact")


def _excusing(program, kind, message):
    """The program's habit, if any, for which relight may say this."""
    habits = (each for each in program.habits if getattr(each, kind))
    return next((each for each in habits if re.search(getattr(each, kind), message)), None)


def _silenced():
    return mock.patch.object(logging.getLogger("relight"), "disabled", True)


def _report(program, verdict):
    lines = (f"{number:3} {line}" for number, line in enumerate(program.text.splitlines(), 1))
    title = f"Seed {program.seed} on {program.ranks} ranks {verdict.outcome}"
    return "\n".join([f"{title}: {'; '.join(program.names)}", *lines, verdict.failure])
