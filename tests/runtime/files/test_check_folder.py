"""The runs of `relight check` work in copies of the user's folder."""

from pathlib import Path

import pytest

from relight.job.model import Job
from relight.run.model import Run
from relight.runtime.files import trial_folder
from relight.runtime.files.check_folder import CheckFolder
from tests.runtime.files.test_code import write


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(trial_folder, "MAX_BYTES", 100)
    monkeypatch.setattr(trial_folder, "MAX_FOLDER_ENTRIES", 8)
    root = tmp_path / "project/src"
    write(root, {"train.py": "", "best.pt": "mine", "runs/own/best.pt": "mine"})
    write(root, {"large.csv": "x" * 200} | {f"images/{n}": "image" for n in range(9)})
    write(tmp_path, {"disk/last.pt": "mine"})
    (root / "out").symlink_to(tmp_path / "disk")
    (root / "loop").symlink_to(root)
    return root


@pytest.fixture
def folder(root, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    settings = {"args": [f"--out={root}/out", f"{root}2/data"], "storage": str(scratch / "runs")}
    return CheckFolder(Job(entrypoint="train.py", **settings).anchored(root), scratch)


def test_each_run_begins_with_the_users_files_and_changes_none(root, folder):
    names = {"best.pt", "runs/own/best.pt", "out/last.pt"}
    for run_id in ("one", "two"):
        job = folder.prepare()
        copy = Path(job.working_dir)
        assert job.args == [f"--out={copy}/out", f"{root}2/data"]
        assert {(copy / name).read_text() for name in names} == {"mine"}
        write(copy, dict.fromkeys([*names, f"{run_id}/new", "../above"], run_id))
        kept, written = folder.collect(Run(run_id=run_id), print)

        assert written == {*names, "RUN_ID/new", "../above"}
        assert {(kept / name).read_text() for name in written} == {run_id}
    assert {(root / name).read_text() for name in names} == {"mine"}
    assert folder.changed_originals() == []


def test_what_is_too_large_to_copy_is_named_and_so_is_a_change_to_it(root, folder):
    copy = Path(folder.prepare().working_dir)
    assert folder.describe_gaps().endswith(": paths outside it, images, large.csv.")
    write(copy, {"large.csv": "changed"})
    write(root, {"by_absolute_path": ""})

    assert folder.changed_originals() == ["by_absolute_path", "large.csv"]
