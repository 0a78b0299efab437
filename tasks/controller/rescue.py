"""What is saved after a failure: a survivor's state, or a snapshot in memory. Pure functions."""

from collections.abc import Mapping
from typing import NamedTuple

from relight.schema.errors import Error, PeerCorrupted, ReplicasDiffer
from relight.tasks.protocol.messages import Frozen, OfferSnapshot, Rescue

INEXACT = "State was not given all that training changes, so only a checkpoint may be exact"


class Choice(NamedTuple):
    rank: int | None
    """The survivor to ask. None for a snapshot, of which every worker has a part."""
    step: int
    order: Rescue | OfferSnapshot
    why_no_peer: str = ""


def can_help(cause: Error) -> bool:
    """Whether a rescue is worth trying after this error.

    It is not where the run will not go on, or where it is saving that has failed. Nor is it after a
    wrong bit, which the gradients have carried to every rank since it came.
    """
    if ReplicasDiffer.__name__ in cause.bases or cause.type == PeerCorrupted.__name__:
        return False
    return cause.kind in ("lost", "exit", "exception", "collective", "stall")


def from_peer(answers: Mapping[int, Frozen], size: int) -> Choice | str:
    """The survivor to ask, or why there is none.

    One may be a step ahead of another. A boundary that every rank has a record of comes first,
    since that needs no seed to be exact.
    """
    survivors = {a.step: rank for rank, a in sorted(answers.items())[::-1] if a.step is not None}
    records = {
        step: tuple(answers[r].records.get(step) if r in answers else None for r in range(size))
        for step in survivors
    }
    if survivors:
        step = max(survivors, key=lambda step: (all(records[step]), step))
        if len({answer.checksum for answer in answers.values() if answer.step == step}) > 1:
            return "the surviving ranks' weights or optimizer state differ"
        return Choice(survivors[step], step, Rescue(records[step]))
    refusals = (refusal(r, a.refusal) for r, a in sorted(answers.items()) if a.refusal)
    return next(refusals, "no rank was left with a finished step")


def from_memory(answers: Mapping[int, Frozen], size: int, why_no_peer: str) -> Choice | str:
    """The newest snapshot that every rank's worker holds, or else the same reason."""
    held = [answer.snapshots for answer in answers.values()]
    if len(held) == size and (steps := frozenset.intersection(*held)):
        return Choice(None, max(steps), OfferSnapshot(max(steps)), why_no_peer)
    return why_no_peer


def refusal(rank: int, why: str) -> str:
    return f"rank {rank} could not save them, as {why}"


def note(result: Choice | str, saved_step: int, reached_step: int) -> str | None:
    parts = []
    if isinstance(result, str):
        why = result
    elif result.step != saved_step:
        why = result.why_no_peer or "what was saved could not be stored"
    elif result.rank is not None:
        return f"step {result.step} was rescued from rank {result.rank}"
    else:
        parts, why = [f"step {result.step} was rescued from memory"], result.why_no_peer
    if reached_step > saved_step:
        parts.append(f"steps {saved_step + 1} to {reached_step} were not rescued: {why}")
    return "; ".join(parts) or None
