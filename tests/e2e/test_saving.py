"""When a run saves by default, and what a stop does when uploads lag."""

import pytest

import relight
from tests.s3 import FaultProxy, moto_server
from tests.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.plain]


def test_a_long_evaluation_before_a_save_does_not_stop_the_saving(project):
    source = """
        import torch

        def train():
            state = relight.State(model=torch.nn.Linear(1, 1))
            for step in state.steps(10**6):
                torch.distributed.barrier()
                time.sleep(0.02)
                if step <= 3:  # all that the policy has to go by
                    time.sleep(3 * on(0))
                    state.save()
                if step == 4:
                    note(evaluated=True)
    """

    def see_more_saves():
        until(lambda: project.notes("evaluated"))
        # Were the wait for rank 0 a cost of saving, the next save would come after 150 s.
        project.until(lambda run: run.saved_step > 3)
        relight.cancel(project.storage, project.run_id)

    run = project.run(project.job(source, workers=2, backend="gloo"), see_more_saves)
    assert run.status == "ABORTED"


def test_attempts_that_are_shorter_than_the_interval_still_save(project):
    source = """
        def train():
            began, start = time.monotonic(), resumed()
            if not start:
                loop(lambda step: time.monotonic() - began > 1.5 and die())
    """
    failure = {"max_failures_without_progress": 3}
    run = project.run(project.job(source, checkpoint={"every_s": 3}, failure=failure))

    assert run.status == "FINISHED"
    assert [attempt.from_step for attempt in run.attempts[:2]] == [0, 0]
    assert run.attempts[-1].from_step > 0


def test_show_says_how_much_is_unsaved(project):
    source = "def train(): loop(lambda step: step == 8 and wait_for('finish'))"

    def look():
        project.until(lambda run: (run.step, run.saved_step) == (7, 5))
        assert "2 steps, or 0." in project.cli("show", project.run_id).partition("unsaved")[2]
        project.raise_flag("finish")

    assert project.run(project.job(source, checkpoint={"every_steps": 5}), look).step > 7


@pytest.mark.parametrize("metrics", [None, {"loss": 1}])
def test_a_cancels_save_goes_before_the_uploads_that_are_queued(project, metrics):
    source = f"""
        def train():
            for step in range(1, 1000):
                note(step=step)
                relight.should_save(step)
                save(step, {{os.environ["RANK"]: step}}, sharded=True, metrics={metrics})
    """
    with moto_server() as s3, FaultProxy(s3) as proxy:
        project.storage, project.storage_options = s3.new_bucket(), proxy.options
        stuck = proxy.inject("hang", method="PUT", path="/checkpoints/.*-step1-")

        def cancel():
            until(lambda: stuck.fired and len(project.notes(step=3)) == 2, "full buffers")
            relight.cancel(project.storage, project.run_id, storage_options=proxy.options)

        run = project.run(project.job(source, workers=2), cancel)

    assert run.status == "ABORTED"
    assert run.saved_step == max(project.steps()) > 3
    assert "nothing lost" in run.attempts[0].note
