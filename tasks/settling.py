"""Waits until an attempt's trainers are gone, and each of its saves is committed or given up."""

import math
import time
from collections.abc import Callable

from relight.storage import checkpoints
from relight.tasks.cancel import UPLOAD_GRACE_S
from relight.tasks.hearing import Hearing
from relight.tasks.owner import Owner
from relight.tasks.worker.messages import Abandon, StoreOutputs

STOP_S = 60
ABANDON_S = 2
COMMIT_S = 2
BRIEF_S = 1
"""A wait this short is not announced, and slots get this long to answer even after a cancel."""


def settle(owner: Owner, hearing: Hearing, trainers_gone: Callable[[], None]) -> None:
    roster, commits = hearing.roster, hearing.commits

    def wait(what: str, done: Callable[[], bool], timeout_s: float, at_least_s: float) -> None:
        began = time.monotonic()
        while not done() and (waited_s := time.monotonic() - began) < timeout_s:
            if waited_s >= at_least_s and owner.cancel.older_than(UPLOAD_GRACE_S):
                break
            if waited_s > BRIEF_S:
                owner.wait_for(what)
            hearing.listen()
        owner.wait_for(None)

    def wait_for_slots(what: str, answered: set[int], timeout_s: float, or_else: str) -> None:
        wait(what, lambda: len(answered) == len(hearing.slots), timeout_s, BRIEF_S)
        for rank, slot in enumerate(hearing.slots):
            if rank not in answered:
                slot.lost = or_else
                slot.kill()
                commits.drop_uploading(rank)
                roster.lose(rank)

    try:
        wait_for_slots("the trainers to end", roster.stopped, STOP_S, "could not kill its trainer")
        trainers_gone()
        if not hearing.errors:
            hearing.check_shards()
        commits.drop_incomplete()
        # Storage bounds each of its calls, and a large upload may rightly take long.
        wait("the last save to be stored", hearing.is_stored, math.inf, 0)
        if not commits.is_idle:
            commits.drop_unstored()
            wait("the last save to be committed", hearing.is_stored, COMMIT_S, COMMIT_S)
        if commits.left_files:
            hearing.tell_all(Abandon())
            stuck = "could not give up its upload"
            wait_for_slots("uploads to be given up", roster.idle, ABANDON_S, stuck)
        if owner.job.cluster != "local":
            storing, what = _store_outputs(hearing), "the trainers' files to be stored"
            wait(what, lambda: storing <= roster.outputs_stored | roster.lost, math.inf, BRIEF_S)
            for rank in sorted(storing - roster.outputs_stored):
                host = hearing.slots[rank].machine.host
                hearing.note_unstored(
                    f"{host} was still storing files, and finishes alone if it can."
                )
    finally:
        hearing.ledger.close()
    if hearing.contested_step is not None:
        ours = (c for c in owner.log.run.checkpoints if c.attempt == hearing.attempt)
        checkpoints.retire(owner.log, [c.index for c in ours if c.step >= hearing.contested_step])
    if commits.left_files:
        checkpoints.sweep(owner.log)


def _store_outputs(hearing: Hearing) -> set[int]:
    """Have one slot on each node do it, and return their ranks."""
    slots = hearing.slots
    chosen = {slot.machine.id: rank for rank, slot in enumerate(slots) if not slot.lost}
    for rank in chosen.values():
        slots[rank].tell(StoreOutputs())
    return set(chosen.values())
