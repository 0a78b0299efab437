import itertools
import queue
import threading
from datetime import UTC, datetime

import pytest

from relight.errors import Error, Refused, RelightError, RunIsLive
from relight.run.attempt import Progress
from relight.run.model import OwnerInfo, Pulse, Status
from relight.run.records import AttemptStarted, Claimed
from relight.storage import paths
from relight.storage.managing import runs
from relight.storage.runlog import lease, reader
from relight.storage.runlog.heartbeat import Beat, Heartbeat, read_beat
from relight.storage.store import Store
from relight.storage.threads import spawn
from tests.storage.owners import LONG_S, finish, folders, own, put, save, steps
from tests.training.ranks import forks
from tests.waiting import until

LIVE_S = 5
"""Long enough not to lapse, and short enough for frequent beats."""
CLAIM = Claimed(owner=OwnerInfo(host="there", pid=2))


def race(place, rounds, barrier, results) -> None:
    storage = Store(*place)
    for number in range(rounds):

        def together(run):
            barrier.wait()
            return CLAIM

        barrier.wait()
        try:
            log = lease.claim(storage, f"run-{number // 2}", together)
        except RunIsLive:
            log = None
        barrier.wait()
        results.put((number, log is not None))
        if log:
            finish(log)


@pytest.mark.slow
def test_of_eight_processes_that_claim_at_once_exactly_one_wins(place):
    """Every other round is for a new run, and the rest for one that has ended."""
    context, rounds = forks(), 12
    barrier, results = context.Barrier(8, timeout=120), context.Queue()
    arguments = (place, rounds, barrier, results)
    racers = [context.Process(target=race, args=arguments, daemon=True) for _ in range(8)]
    for racer in racers:
        racer.start()
    outcomes = [results.get(timeout=120) for _ in range(8 * rounds)]
    for racer in racers:
        racer.join()
    assert sorted(number for number, won in outcomes if won) == list(range(rounds))


def test_a_live_owner_is_named_and_keeps_its_run(storage):
    log = own(storage, host="first", lease_s=LIVE_S)
    message = r"owned by process \d+ on first, since 20.*`relight cancel run`"
    with Heartbeat(log), pytest.raises(RunIsLive, match=message):
        own(storage)
    assert finish(log).term == 0


def test_a_dead_owner_is_replaced_with_the_history_intact(storage):
    first = own(storage, host="first")
    first.append(AttemptStarted(number=1, workers=2, from_step=0))
    save(first, 10)
    waits, seen = [], []
    second = lease.claim(
        storage, "run", lambda run: seen.append(run) or CLAIM, waiting=waits.append
    )
    assert seen == [first.run]
    assert "on first" in waits[0]
    assert (second.term, steps(second.run), second.run.attempts[0].outcome) == (3, [10], "lost")


def test_an_ended_run_is_claimed_without_a_wait(disk):
    finish(own(disk, lease_s=LONG_S))
    assert lease.claim(disk, "run", lambda run: CLAIM, waiting=pytest.fail).term == 2


def test_an_owner_that_ends_while_it_is_watched_is_followed(disk):
    first = own(disk, lease_s=LONG_S)
    assert lease.claim(disk, "run", lambda run: CLAIM, waiting=lambda _: finish(first)).term == 2


def test_a_claim_can_be_backed_out_of_or_cancelled(disk):
    with pytest.raises(ZeroDivisionError):
        lease.claim(disk, "run", lambda run: 1 / 0)
    assert disk.names() == []
    log = own(disk, lease_s=LONG_S)
    with pytest.raises(Refused, match="Cancelled"):
        lease.claim(disk, "run", lambda run: CLAIM, cancelled=lambda: True)
    assert reader.load(log.store) == log.run


def test_a_run_deleted_just_before_the_claim_is_not_half_revived(disk):
    finish(own(disk))
    with pytest.raises(Refused, match="deleted just now"):
        lease.claim(disk, "run", lambda run: runs.delete(disk, "run") or CLAIM)
    assert disk.names() == []


def test_a_folder_with_other_files_is_not_taken_for_a_run(disk):
    disk.write("data/images.tar", b"precious")
    with pytest.raises(Refused, match=r"holds images\.tar but no run log"):
        own(disk, "data")
    assert list(disk.sizes()) == ["data/images.tar"]


def test_liveness_does_not_trust_the_owner_s_clock(disk):
    log, counts = own(disk, lease_s=0.3), itertools.count()

    def beat_in_the_past() -> bool:
        beat = Beat(
            count=next(counts), at=datetime(2001, 1, 1, tzinfo=UTC), lease_s=1, pulse=Pulse()
        )
        log.store.write(paths.lease(0), beat.model_dump_json().encode())
        return False

    with pytest.raises(RunIsLive):
        lease.claim(disk, "run", lambda run: CLAIM, cancelled=beat_in_the_past)
    assert not lease.is_live(disk, "run")


def test_an_outage_does_not_count_as_the_owner_s_silence(s3, proxy):
    own(s3, lease_s=0.5)
    fault = proxy.inject("slow", method="GET", path="/lease/", times=3, delay_s=0.5)
    assert not lease.is_live(s3, "run")
    assert sum("/lease/" in path for _, path in proxy.requests) > fault.fired == 3


def test_the_lease_outlasts_an_outage_and_a_broken_pulse(s3, proxy):
    log = own(s3, lease_s=0.2)
    with proxy.inject("403") as fault, Heartbeat(log, pulse=lambda: 1 / 0):
        until(lambda: fault.fired > 4)
        fault.lift()
        until(lambda: read_beat(log.store, 0))
        assert read_beat(log.store, 0).count > 1


def test_the_lease_tells_of_a_newer_claim_once(disk):
    first, told = own(disk), queue.Queue()
    own(disk, host="second")
    with Heartbeat(first, on_replaced=told.put):
        assert "on second" in str(told.get(timeout=60))
    assert told.empty()


def test_a_cancel_reaches_its_own_term_only(disk):
    first, cancels = own(disk), []
    lease.request_cancel(disk, first.run)
    second = own(disk)
    with Heartbeat(second, on_cancel=lambda: cancels.append(second.term)):
        until(lambda: (beat := read_beat(second.store, second.term)) and beat.count > 5)
        assert cancels == []
        lease.request_cancel(disk, second.run)
        until(lambda: cancels)
    assert cancels == [second.term]


def test_slow_stacks_do_not_stop_the_beat(disk):
    log, asked, ready = own(disk), threading.Event(), threading.Event()
    answers = iter(["rank 0\nin train()", "later"])

    def stacks() -> str:
        asked.set()
        ready.wait()
        return next(answers)

    with Heartbeat(log, stacks=stacks):
        asking = spawn(lambda: lease.request_stacks(disk, log.run))
        until(lambda: asked.is_set() and read_beat(log.store, 0))
        count = read_beat(log.store, 0).count
        until(lambda: read_beat(log.store, 0).count > count + 2)
        ready.set()
        assert asking.result() == "rank 0\nin train()"
        assert lease.request_stacks(disk, log.run) == "later"
    with pytest.raises(RelightError, match="gave no stacks within"):
        lease.request_stacks(disk, log.run, timeout_s=0.1)


def test_a_reader_sees_the_pulse_of_a_live_run_and_the_crash_of_a_silent_one(disk):
    log = own(disk, lease_s=LONG_S)
    log.append(AttemptStarted(number=1, workers=1, from_step=0))
    pulse = Pulse(attempt=1, progress=Progress(metrics={"loss": 0.5}), waiting_for="a GPU")
    with Heartbeat(log, pulse=lambda: pulse):
        until(lambda: runs.read_run(disk, "run").waiting_for == "a GPU")
    live = runs.read_run(disk, "run")
    assert (live.status, live.metrics) == (Status.RUNNING, {"loss": 0.5})
    own(disk, "silent")
    until(lambda: runs.read_run(disk, "silent").status == Status.CRASHED)
    assert runs.read_run(disk, "silent").error.type == "OwnerLost"


def test_closing_a_lapsed_run_cleans_up_and_ends_it_once(storage):
    log, error = own(storage), Error("OwnerLost", "gone", "owner")
    kept = save(log, 1)
    put(log, 2)
    run = runs.close_lapsed(storage, "run", Status.CRASHED, error)
    assert (run.status, run.error) == (Status.CRASHED, error)
    assert (run.owner.flow, folders(log)) == ("other", {kept.folder})
    assert runs.close_lapsed(storage, "run", Status.ABORTED) == run


def test_a_quick_look_refuses_a_live_run_and_lets_a_silent_one_pass(disk):
    log = own(disk, lease_s=3600)
    lease.refuse_if_seen_alive(disk, "run")
    lease.refuse_if_seen_alive(disk, "no-such-run")
    with Heartbeat(log), pytest.raises(RunIsLive):
        until(lambda: lease.refuse_if_seen_alive(disk, "run"))


def test_a_live_run_is_not_closed(disk):
    with Heartbeat(own(disk, lease_s=LIVE_S)), pytest.raises(RunIsLive):
        runs.close_lapsed(disk, "run", Status.CRASHED)
