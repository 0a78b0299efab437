"""A rescue skips no code, and a snapshot in memory serves where a peer must not."""

import socket
import threading
from types import SimpleNamespace

import pytest

from relight.flows.policies.failure import decide
from relight.runtime.controller import rescue_plan
from relight.runtime.controller.policies import GiveUp
from relight.runtime.protocol import trainer_messages as says
from relight.runtime.protocol.messages import Frozen, NotRescued, Rescue
from relight.runtime.worker.checkpoints.rescue_relay import RescueRelay
from relight.runtime.worker.checkpoints.saves import Saves
from relight.storage.store import Store
from tests import plain_cluster
from tests.project import Project
from tests.runtime.rescue.test_last_steps import COUNT


def frozen(step, last_record, replicas=(0, 1), checksum=None):
    records = dict.fromkeys((last_record - 1, last_record), b"record")
    return Frozen(records, step, checksum=checksum, replicas=frozenset(replicas))


def choice(answers, size=2):
    chosen = rescue_plan.from_peer(answers, size)
    return chosen if isinstance(chosen, str) else (*chosen.writers, chosen.step)


def test_a_step_is_rescued_only_if_every_rank_has_a_record_of_it():
    ahead, behind = frozen(20, 20), frozen(None, 19)
    assert choice({0: ahead, 1: behind}) == choice({0: ahead}) == "rank 1 left no record of step 20"
    assert choice({0: behind, 1: ahead}) == "rank 0 left no record of step 20"
    assert choice({0: frozen(None, 20), 1: ahead}) == (1, 20)


def test_the_step_before_is_rescued_if_a_rank_still_holds_it():
    assert choice({0: frozen(19, 19), 1: frozen(20, 20)}) == (0, 19)


def test_each_shard_needs_a_survivor_at_the_same_step_and_only_replicas_are_compared():
    def with_survivors(*steps, checksums=(0, 1, 0, 1)):
        answers = {r: frozen(steps[r], 20, (r % 2, r % 2 + 2), checksums[r]) for r in range(4)}
        return choice(answers, size=4)

    assert with_survivors(20, 20, 20, None) == (0, 1, 20)
    assert with_survivors(None, 20, 20, None) == (1, 2, 20)
    assert with_survivors(20, 19, 19, None) == (1, 2, 19)
    orphaned = "no survivor held the shard of ranks 1, 3 at step 20"
    assert with_survivors(20, None, 20, None) == with_survivors(20, 19, 20, None) == orphaned
    assert "differ" in with_survivors(20, 20, 20, None, checksums=(0, 1, 2, 1))


PROGRAM = """
    def train():
        state = relight.State(count=(count := Count()))
        try:
            for step in state.steps(30, seed=0):
                if step == 21 and relight.context().rank != {rank}:
                    note(ahead=True)
                    wait_for("never")
                count.value += 1
                if step == 20 and relight.context().rank == {rank}:
                    ahead = f'"attempt": {{relight.context().attempt}}, '
                    while not any(ahead in n and "ahead" in n for n in open(SHARED / "notes")):
                        time.sleep(0.01)
                    {fault}
                note(step=step)
        finally:
            state.save()
    """


@pytest.mark.parametrize(
    ("rank", "fault"), [(0, "validate()"), pytest.param(1, "sys.exit(3)", marks=pytest.mark.slow)]
)
def test_a_lasting_error_at_the_end_of_a_step_is_never_skipped_and_ends_the_run(
    tmp_path, rank, fault
):
    with Project(tmp_path, "local", None) as project:
        job = project.job(
            COUNT + PROGRAM.format(rank=rank, fault=fault),
            workers=2,
            checkpoint={"every_steps": 19},
            failure={"max_failures_without_progress": 1},
        )
        run = plain_cluster.run(job, project.run_id, max_attempts=2)

    assert [(a.error.rank, a.from_step, a.progressed) for a in run.attempts] == [
        (rank, 0, True),
        (rank, 19, False),
    ]
    assert f"rank {rank} left no record of step 20" in run.attempts[1].note
    assert run.saved_step == 19
    assert isinstance(decide(run, job.failure, 0), GiveUp)


@pytest.mark.slow
def test_a_snapshot_serves_when_rank_0_is_killed_where_a_peer_was_expected_to(tmp_path):
    source = """
    import torch
    from relight.training.session import current

    def train():
        layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        model = torch.nn.parallel.DistributedDataParallel(layers)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        state, copied = relight.State(model=model, optimizer=optimizer), None
        for step in state.steps(10**6 if relight.context().attempt == 1 else 0, seed=0):
            if current().is_snapshot_due() and not copied:
                note(copied=(copied := step - 1))
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
            if copied and on(1):
                (SHARED / "updated").touch()
            if copied and on(0):
                wait_for("updated")
                die()
            time.sleep(0.01)
    """
    with Project(tmp_path, "local", None) as project:
        job = project.job(source, workers=2, backend="gloo", checkpoint={"every_steps": 10**6})
        first, second = plain_cluster.run(job, project.run_id).attempts
        [copied] = {note["copied"] for note in project.notes("copied")}

    assert (first.error.rank, first.error.type) == (0, "TrainerKilled")
    assert (second.restored_from, second.from_step) == ("memory", copied)


def test_a_survivor_that_refuses_leaves_the_only_free_buffers_snapshot_in_place(tmp_path):
    told, gone = [], threading.Event()
    trainer = SimpleNamespace(send=lambda *_: None, receive=lambda: says.Refused("it cannot"))
    saves = Saves("node", socket.create_server(("127.0.0.1", 0)), told.append)
    saves.begin_run(Store(str(tmp_path)))
    saves.reserve(gone)  # as for an upload that takes long
    number, _ = saves.reserve(gone)
    saves.handle(says.SnapshotCopied(5, says.Copy(number, {}, 0)))
    RescueRelay(trainer, gone, saves, told.append).rescue(Rescue((b"record",) * 2))

    assert (told[-1], saves.snapshot_steps()) == (NotRescued("it cannot"), {5})
