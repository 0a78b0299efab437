"""What becomes of a save that an attempt has left to the next, when that one goes wrong."""

from relight.errors import Error
from relight.flows.policies import saving
from relight.job.model import Job
from relight.run.attempt import Attempt
from relight.run.model import Run, now
from relight.runtime.controller import events as e
from relight.runtime.controller.checkpointing.pending import Assembler, PendingSaves
from relight.runtime.controller.checkpointing.save_timer import SaveTimer
from relight.runtime.controller.states import AttemptMachine
from relight.runtime.protocol import messages as m

JOB = Job(entrypoint="train.py:train")
FIRST = Attempt(number=1, workers=1, from_step=0, job_version=1, started_at=now())
RUN = Run(run_id="run", term=0, attempts=(FIRST,))


def second_attempt():
    """The worker `old` is uploading step 100. Gives a function that hands the attempt events."""
    pending, holder = PendingSaves(), m.Holder("node", "", ("", 0), b"", {})
    assembler = Assembler(pending, 0, 1, ("old", "gone"), send=lambda *_: None)
    for rank in (0, 1):
        part = m.Part(100, m.Purpose.ROUTINE, sharded=True)
        assembler.offer(rank, m.FilesOffered(part, 0, (), holder))
    pending.hear("gone", m.Uploaded(0))
    attempt = AttemptMachine(JOB, RUN, pending, SaveTimer(JOB.checkpoint, saving))

    def hand(*events):
        return [command for event in (*events, e.Tick()) for command in attempt.handle(event, 0)]

    return attempt, pending, hand


def launch(hand):
    hand(e.Connected(), e.Placed(["new"], ["node"], ["host"]))
    hand(e.WorkerNews("new", [m.Listening("host", 1, 1)]), e.DatasetsSplit(), e.Launched(RUN))


def test_an_attempt_with_nothing_left_to_do_fails_if_the_last_save_is_lost():
    attempt, _, hand = second_attempt()
    launch(hand)
    hand(e.WorkerNews("new", [m.Returned()]))
    hand(e.WorkerNews("new", [m.Stopped()]), e.WorkerNews("old", [m.Lost("died")]))
    hand(e.WorkerNews("new", [m.Abandoned()]))
    hand(e.CleanedUp(0))

    assert attempt.outcome[0] == "failed" and "step 100 was lost" in attempt.outcome[1]


def test_a_restore_is_sent_to_no_worker_that_has_gone():
    _, pending, hand = second_attempt()
    launch(hand)

    assert list(pending.newest.holders) == ["old"]


def test_a_run_that_cannot_rejoin_its_cluster_does_not_wait_for_uploads():
    _, pending, hand = second_attempt()
    commands = hand(e.RunEnding(), e.Disconnected())

    assert pending.is_idle
    assert commands == [e.Warn("The save of step 100 was given up before it was stored.")]


def test_a_commit_is_written_before_a_command_that_may_end_the_run():
    _, _, hand = second_attempt()
    commands = hand(e.WorkerNews("old", [m.Uploaded(0)]))

    assert list(map(type, commands)) == [e.WriteCommit, e.Connect]


def test_the_upload_behind_one_that_failed_is_spared_by_the_sweep_and_needs_another():
    pending, holder = PendingSaves(), m.Holder("node", "", ("", 0), b"", {})
    assembler = Assembler(pending, 0, 1, ["worker"], send=lambda *_: None)
    _, second = (
        assembler.offer(0, m.FilesOffered(m.Part(step, m.Purpose.ROUTINE), step, (), holder))
        for step in (1, 2)
    )
    pending.hear("worker", m.Failed(Error("StorageError", "denied", "storage")))
    pending.hear("worker", m.UploadFailed(1))

    assert not pending.saves and [save.step for save in pending.dropped] == [1, 2]
    assert pending.begin_clean_up() == {second.folder} and pending.needs_clean_up
