"""Each local trial has a working folder of its own."""

import os
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from relight.job.model import Job
from relight.run.model import Run, now
from relight.runtime.files import trial_folder
from relight.runtime.files.code import read_code
from tests.runtime.files.test_code import write

BEGUN = now()


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(trial_folder, "MAX_BYTES", 100)
    monkeypatch.setattr(trial_folder, "MAX_FOLDER_ENTRIES", 5)
    files = {"train.py": "", ".gitignore": "data/\nout/", "out/best.pt": "earlier" * 100}
    data = {"data/large.csv": "x" * 200} | {f"images/{n}": "image" for n in range(6)}
    write(tmp_path / "project/src", files | data | {"../words.txt": "above"})
    return Job(entrypoint="train.py").anchored(tmp_path / "project/src")


def trial(number):
    return Run(run_id=f"s-00{number}", url="", sweep="s", created_at=BEGUN)


@contextmanager
def running(number, job):
    with ExitStack() as held:
        yield Path(trial_folder.code_for(trial(number), job, read_code(job), held).bundle.folder)


def test_trials_read_the_same_data_and_keep_what_each_writes(job):
    with running(1, job) as first, running(2, job) as second:
        for folder, text in ((first, "one"), (second, "two")):
            read = [(folder / n).read_text()[:5] for n in ("data/large.csv", "images/5")]
            assert (read, (folder / "../words.txt").read_text()) == (["xxxxx", "image"], "above")
            write(folder, {"out/best.pt": text, "logs/new": text})
        assert (first / "data/large.csv").is_symlink() and (first / "images").is_symlink()
        assert set(read_code(job).bundle.sources) == {"train.py"}

    assert Path(job.working_dir, "out/best.pt").read_text() == "earlier" * 100
    for folder, text in ((first, "one"), (second, "two")):
        files = (path for path in folder.parents[1].rglob("*") if not path.is_dir())
        left = {str(path.relative_to(folder)): path.read_text() for path in files}
        assert left == {"out/best.pt": text, "logs/new": text}
    assert trial_folder.shared_change(trial(1), job) is None


def test_a_resume_after_a_kill_has_its_own_files_and_todays_others(job):
    killed = trial_folder.code_for(trial(1), job, read_code(job), ExitStack())
    write(Path(killed.bundle.folder), {"out/best.pt": "own"})
    write(Path(job.working_dir), {"train.py": "edited"})
    with running(1, job) as folder:
        assert [(folder / n).read_text() for n in ("out/best.pt", "train.py")] == ["own", "edited"]


@pytest.mark.parametrize("name", ["data/large.csv", "images/new"])
def test_a_write_to_what_is_too_large_to_copy_is_the_trials_error(job, name):
    os.utime(Path(job.working_dir, "images"), (0, 0))
    with running(1, job) as folder:
        write(folder, {name: "overwritten"})
    culprit = name.removesuffix("/new")
    assert f"src/{culprit} changed" in trial_folder.shared_change(trial(1), job).message


def test_a_lock_that_came_and_went_in_a_shared_folder_is_no_error(job):
    os.utime(Path(job.working_dir, "images"), (0, 0))
    with running(1, job) as folder:
        (folder / "images/lock").touch()
        (folder / "images/lock").unlink()
    assert trial_folder.shared_change(trial(1), job) is None


def test_weights_among_many_other_files_are_each_trials_own(job):
    write(Path(job.working_dir), {"images/best.pt": "earlier"})
    with running(1, job) as first, running(2, job) as second:
        write(first, {"images/best.pt": "one"})
        assert (second / "images/best.pt").read_text() == "earlier"


def test_a_large_log_that_another_process_writes_is_no_error(job):
    with Path(job.working_dir, "data/large.csv").open("a") as log, running(1, job):
        print("more", file=log, flush=True)
    assert trial_folder.shared_change(trial(1), job) is None


def test_any_other_run_uses_the_folder_in_place(job):
    code, run = read_code(job), trial(1).model_copy(update={"sweep": None})
    assert trial_folder.code_for(run, job, code, ExitStack()) is code


@pytest.mark.plain
def test_two_local_trials_write_under_one_name_at_once(project):
    source = """
        def train(config):
            Path("out/weights").write_text(Path("data/rows").read_text() + str(config["x"]))
            (SHARED / f"wrote-{config['x']}").touch()
            wait_for(f"wrote-{3 - config['x']}")
            save(1, metrics={"loss": int(Path("out/weights").read_text())})
    """
    write(project.folder, {".gitignore": "data/\nout/", "data/rows": "1", "out/weights": "0"})
    sweep = {"metric": "loss", "parallel": 2, "space": {"config.x": {"grid": [1, 2]}}}
    run = project.run(project.job(source, cluster="local", workers=1, sweep=sweep))

    assert [trial.score for trial in run.trials] == [11, 12]
    files = sorted(project.folder.glob("relight-trials/*/*/*/*/*"))
    assert [file.read_text() for file in files] == ["11", "12"]
    assert (project.folder / "out/weights").read_text() == "0"
