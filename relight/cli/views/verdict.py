"""What `relight check` prints."""

from collections.abc import Iterable, Sequence

from rich.text import Text

from relight.cli.views import summary
from relight.cli.views.terminal import Terminal, text
from relight.flows.starting.check import (
    Differs,
    Exact,
    Failed,
    StartedOver,
    TooFewCheckpoints,
    Verdict,
)
from relight.schema.events import Event, Line
from relight.tasks.controller.reporter import Watcher

MAX_FILES = 10


class Progress(Watcher):
    """Shows a check's progress. Of the trainers' output it shows only relight's warnings."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._said: set[str] = set()

    def announce(self, words: str) -> None:
        self._terminal.print(text(words))

    def event(self, event: Event) -> None:
        if event.kind == "checkpoint":
            self._terminal.print(text(f"  saved step {event.step}", "dim"))
        elif event.kind == "warning":
            self._once(f"Warning: {event.message}", "yellow")

    def lines(self, lines: Sequence[Line]) -> None:
        for line in lines:
            if warning := line.text.partition("relight: ")[2]:
                self._once(f"Warning: {warning}", "yellow")

    def waiting(self, what: str | None) -> None:
        if what:
            self._once(f"  waiting for {what}", "dim")

    def _once(self, words: str, style: str) -> None:
        if words not in self._said:
            self._said.add(words)
            self._terminal.print(text(words, style))


def describe(verdict: Verdict) -> list[Text]:
    match verdict:
        case Exact(resumed_from, compared, rescued):
            also = f", and from rescues of steps {_listed(rescued)}" if rescued else ""
            return [
                text("Exact: the killed run matches the unbroken one, bit for bit.", "bold green"),
                text(f"It resumed from steps {_listed(resumed_from)}{also}."),
                text(f"The checkpoints of steps {_listed(compared)} were compared."),
            ]
        case Differs(step, _, None):
            return _problem(
                f"Not deterministic: with no kill, two runs differ at step {step}.",
                *_files(verdict),
                "So no resume can be compared. Seed every generator, ask for deterministic "
                "kernels, and keep times and paths out of the state.",
            )
        case Differs(step, _, resumed_from):
            return _problem(
                f"The resume is not exact: after one from step {resumed_from}, step {step} "
                "differs. Two unbroken runs match.",
                *_files(verdict),
                "Something that training changes is not saved, or not loaded again: a scheduler, "
                "a counter, a generator or the place in the data. Hand it to State.",
            )
        case StartedOver(resumed_from, saved):
            return _problem(
                f"The job does not resume: given step {resumed_from}, it saved step {saved} again.",
                "Go on from the checkpoint that relight.restore() returns.",
            )
        case Failed(run, resumed_from):
            when = "with no kill" if resumed_from is None else f"after a resume from {resumed_from}"
            return [*_problem(f"The job failed {when}."), *summary.error(run)]
        case TooFewCheckpoints(steps):
            found = f"only step {steps[0]}" if steps else "no checkpoint"
            return _problem(
                f"Nothing to compare: the job saved {found} through relight, and two are needed.",
                "Use State, relight.save with a folder, or an integration.",
            )


def _problem(headline: str, *more: str) -> list[Text]:
    return [text(headline, "bold red"), *map(text, more)]


def _files(verdict: Differs) -> list[str]:
    lines = [f"  {difference}" for difference in verdict.differences]
    rest = len(lines) - MAX_FILES
    return lines[:MAX_FILES] + [f"  and {rest} more files"] * (rest > 0)


def _listed(steps: Iterable[int]) -> str:
    return ", ".join(map(str, steps))
