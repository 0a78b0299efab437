"""`relight check`, on the kinds of program that it must tell apart."""

from pathlib import Path

import pytest

from relight.cli import main

pytestmark = pytest.mark.plain

COUNTING = """
    import random

    class Sums:
        def __init__(self):
            self.totals = {"steps": 0, "draws": 0.0}
        def state_dict(self):
            return {"totals": self.totals}
        def load_state_dict(self, state):
            if config_of_run.get("unloadable"):
                raise KeyError("no such field")
            self.totals = state["totals"]

    def train(config):
        global config_of_run
        config_of_run = config
        random.seed(relight.context().rank)
        sums, forgotten = Sums(), 0
        state = relight.State(sums=sums)
        for step in state.steps(5000):
            note(step=step, run=relight.context().run_id)
            forgotten += 1
            sums.totals["steps"] += forgotten if config.get("forgets") else 1
            is_noisy = step >= config.get("noise_from", 10**9)
            sums.totals["draws"] += time.time() if is_noisy else random.random()
"""


@pytest.fixture
def check(project, capsys, monkeypatch):
    monkeypatch.chdir(project.folder)

    def run(source, *flags, **fields):
        project.job(source, **fields)
        code = main(["check", "job.yaml", *flags])
        assert not list(Path(project.storage).glob("*"))
        return code, capsys.readouterr().out

    return run


def test_an_exact_job_is_killed_and_passes(project, check):
    code, output = check(COUNTING, "--steps", "4", "--workers", "2", "--run-id", "my")

    assert project.steps(rank=0, run="my-unbroken") == [1, 2, 3, 4, 5]
    assert project.steps(rank=0, run="my-killed") == [1, 2, 3, 3, 4, 4, 5]
    assert code == 0
    assert "Exact" in output and "resumed from steps 2, 3." in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("forgets=true", ["not exact: after one from step 1", "sums.pkl), at totals.steps: 3 "]),
        ("noise_from=2", ["Not deterministic", "at step 2", "at totals.draws"]),
        ("unloadable=true", ["failed after a resume from 1", "no such field"]),
    ],
)
def test_a_wrong_resume_is_told_from_noise_and_from_a_failure(check, setting, words):
    code, output = check(COUNTING, "--steps", "2", "--set", f"config.{setting}")

    assert code == 1
    assert all(each in output for each in words), output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "words"),
    [("pass", "Nothing to compare"), ("for step in range(1, 9): save(step)", "does not resume")],
)
def test_a_job_that_saves_nothing_or_starts_over_does_not_pass(check, body, words):
    code, output = check(f"def train():\n    {body}", "--steps", "3")

    assert (code, words in output) == (1, True), output
