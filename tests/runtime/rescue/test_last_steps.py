"""Real workers and trainers: no run finishes with steps that `State` has not saved."""

import pytest

import relight
from tests import plain_cluster
from tests.project import Project

COUNT = """
    class Count:
        value = 0

        def state_dict(self):
            return {"value": self.value}

        def load_state_dict(self, state):
            self.value = state["value"]
"""


def run(tmp_path, source, workers=2, **fields):
    with Project(tmp_path, "local", None) as project:
        job = project.job(COUNT + source, workers=workers, **fields)
        return plain_cluster.run(job, project.run_id, max_attempts=2), project.notes("died")


def newest(run):
    commit = run.checkpoints[-1]
    return commit.step, relight.State.read(commit, "count", rank=1)["value"]


def test_the_step_of_a_break_is_saved_as_it_was_then_but_only_if_the_program_ends_well(tmp_path):
    result, died = run(
        tmp_path,
        """
    def train():
        state = relight.State(count=(count := Count()))
        for step in state.steps(1000):
            count.value += 1
            if step == 7:
                break
        count.value = "changed after the loop"
        if on(0):
            die()
        sys.exit(0)
    """,
    )

    assert died and [attempt.outcome for attempt in result.attempts] == ["failed", "finished"]
    assert result.attempts[1].from_step < 7
    assert newest(result) == (7, 7)


def test_a_retry_does_not_train_on_past_a_break_that_a_later_save_has_committed(tmp_path):
    result, died = run(
        tmp_path,
        """
    def train():
        state = relight.State(count=(count := Count()))
        for step in state.steps(1000):
            count.value += 1
            if step == 7:
                break
        state.save({"score": 1})
        if on(0):
            die()
    """,
        workers=1,
    )

    assert died and [attempt.from_step for attempt in result.attempts] == [0, 7]
    assert (result.checkpoints[-1].step, result.checkpoints[-1].metrics) == (7, {"score": 1})


@pytest.mark.slow
def test_a_step_in_which_no_object_changed_does_not_count_and_later_loops_go_on(tmp_path):
    result, _ = run(
        tmp_path,
        """
    def train():
        state = relight.State(count=(count := Count()))
        for last in (2, 4, 6, 8):  # more breaks than a worker has buffers
            for step in state.steps(1000):
                if step > last:
                    break
                count.value += 1
    """,
    )

    assert [attempt.outcome for attempt in result.attempts] == ["finished"]
    assert newest(result) == (8, 8)


@pytest.mark.parametrize("steps", ["state.steps(1000)", "(held := state.steps(1000))"])
def test_a_save_that_the_program_makes_itself_after_the_loop_stays_the_newest(tmp_path, steps):
    result, _ = run(
        tmp_path,
        f"""
    def train():
        state = relight.State(count=(count := Count()))
        for step in {steps}:
            count.value += 1
            if step == 7:
                break
        if on(0):
            save(7, {{"export": "done"}}, metrics={{"accuracy": 1}})
    """,
    )

    last = result.checkpoints[-1]
    assert [attempt.outcome for attempt in result.attempts] == ["finished"]
    assert (last.step, last.metrics, last.files[0].name) == (7, {"accuracy": 1}, "export")


def test_a_trainer_that_leaves_no_time_for_the_last_save_does_not_finish(tmp_path):
    result, _ = run(
        tmp_path,
        """
    def train():
        state = relight.State(count=Count())
        while state.step < 7:
            state.advance()
        os._exit(0)
    """,
        workers=1,
    )

    error = result.attempts[0].error
    assert (result.attempts[0].outcome, error.kind) == ("failed", "final")
    assert "before State could save step 7" in error.message
