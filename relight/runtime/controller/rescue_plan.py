"""Pure functions that choose what to save after a failure, so that the last steps are not lost.

The first choice is the state of a surviving trainer (a peer), and the second is a snapshot in the
workers' memory. The Rescuing states in `states.py` carry out the plan.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from relight.errors import Error, PeerCorrupted, ReplicasDiffer
from relight.runtime.protocol.messages import Frozen, OfferSnapshot, Rescue, Status
from relight.wording import ranks_named

INEXACT = "the loop reads a DataLoader without state.batches, so only a checkpoint may be exact"


class Plan(NamedTuple):
    rank: int | None
    """The survivor to ask. It is None for a snapshot, of which every worker has a part."""
    step: int
    order: Rescue | OfferSnapshot
    why_no_peer: str = ""


def can_help(cause: Error) -> bool:
    """Whether a rescue is worth trying after this error.

    It is not if the run will not go on, or if saving itself has failed. Nor is it if a replica is
    corrupt, because the gradients have since carried the fault to every rank.
    """
    if ReplicasDiffer.__name__ in cause.bases or cause.type == PeerCorrupted.__name__:
        return False
    return cause.kind in ("lost", "exit", "exception", "collective", "stall")


def is_a_kill(error: Error) -> bool:
    """Whether a signal ended the trainer, as opposed to its own code."""
    return error.kind == "exit" and error.type == "TrainerKilled"


def from_peer(
    answers: Mapping[int, Frozen], statuses: Mapping[int, Status], killed: Collection[int]
) -> Plan | str:
    """Choose the survivor to ask, or return the reason why none can serve.

    One survivor may be a step ahead of another. Only a step that every rank has a record of can be
    rescued, since a rank may have been stopped before the end of any other.
    """
    survivors = {a.step: rank for rank, a in sorted(answers.items())[::-1] if a.step is not None}
    if not survivors:
        refusals = (refusal(r, a.refusal) for r, a in sorted(answers.items()) if a.refusal)
        return next(refusals, "no rank was left with a finished step")
    unfinished = {
        step: [r for r in statuses if r not in answers or step not in answers[r].records]
        for step in survivors
    }
    step = max(survivors, key=lambda step: (not unfinished[step], step))
    if unfinished[step]:
        return f"{ranks_named(unfinished[step])} left no record of step {step}"
    if len({answer.checksum for answer in answers.values() if answer.step == step}) > 1:
        return "the surviving ranks' weights or optimizer state differ"
    return Plan(survivors[step], step, Rescue(tuple(answers[r].records[step] for r in statuses)))


def from_memory(answers: Mapping[int, Frozen], size: int, why_no_peer: str) -> Plan | None:
    """Choose the newest snapshot that every rank's worker holds, if there is one."""
    held = [answer.snapshots for answer in answers.values()]
    if len(held) == size and (steps := frozenset.intersection(*held)):
        return Plan(None, max(steps), OfferSnapshot(max(steps)), why_no_peer)
    return None


def refusal(rank: int, why: str) -> str:
    return f"rank {rank} could not save them, as {why}"


def note(result: Plan | str, saved_step: int, reached_step: int) -> str | None:
    """Tell the user which step was rescued, and why any later steps were not."""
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
