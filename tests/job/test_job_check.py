import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from relight import Job
from relight.errors import JobError
from relight.job.check import check_job, checked
from relight.runtime.trainer import exceptions, user_code

REMOTE = "head:6379"


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("project").mkdir()
    Path("project/__init__.py").write_text("raise SystemExit('the check ran this code')")
    for file in ("project/train.py", "outside.py"):
        Path(file).write_text("def train(config):\n    def inner(): ...\nraise SystemExit(1)")
    Path("project/broken.py").write_text("import os\ndef train(:\n")


def refusal(**fields):
    try:
        check_job(Job(**{"entrypoint": "project/train.py:train"} | fields))
    except JobError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"entrypoint": "project/trian.py:train"}, "Did you mean train.py?"),
        ({"entrypoint": "nowhere/train.py:train"}, "there is no file"),
        ({"entrypoint": "project.broken:train"}, "broken.py, line 2: invalid syntax"),
        ({"entrypoint": "no_such_package.train:train"}, "no module no_such_package"),
        ({"entrypoint": "project/broken.py"}, "broken.py, line 2: invalid syntax"),
        ({"callbacks": ["absent.py:notify"]}, "callbacks: there is no file"),
        ({"datasets": {"val": "project/broken.py:load"}}, "datasets.val: SyntaxError"),
        ({"working_dir": "nowhere"}, "is not a folder"),
        ({"cluster": REMOTE, "datasets": {"a": "outside.py:train"}}, "outside working_dir"),
        ({"secrets": ["NOT_SET_ANYWHERE"]}, "NOT_SET_ANYWHERE is not set"),
    ],
)
def test_what_would_stop_the_run_is_named(fields, message):
    assert message in refusal(**fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"entrypoint": "project.train:train"},
        {"entrypoint": "json:loads"},
        {"entrypoint": "train:train", "env": {"PYTHONPATH": "project"}},
        {"entrypoint": "only_on_the_nodes:train", "cluster": REMOTE},
        {"datasets": {"a": "outside.py:train"}},
        {"cluster": REMOTE, "callbacks": ["outside.py:train"]},
    ],
)
def test_a_sound_job_passes_without_its_code_being_run(fields):
    assert refusal(**fields) is None


def test_a_file_is_compiled_in_the_encoding_that_it_declares():
    Path("project/train.py").write_text("# coding: latin-1\nclass train: 'é'", encoding="latin-1")
    assert refusal() is None


def test_a_missing_function_is_left_to_the_trainer_and_never_retried():
    assert refusal(entrypoint="json:laods") is None
    with pytest.raises(AttributeError) as raised, patch.object(sys, "path", [*sys.path]):
        user_code.load("json:laods", ".")
    error = exceptions.describe(raised.value, loading=True)
    assert (error.kind, error.message) == ("final", "module 'json' has no attribute 'laods'")


def test_a_missing_extra_is_named_only_where_it_is_needed(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "relight[torch]" in refusal()
    assert "relight[data]" in refusal(backend="none", datasets={"a": "outside.py:train"})
    assert refusal(backend="none") is refusal(cluster=REMOTE) is None


def test_a_job_that_a_command_has_checked_is_not_checked_again_by_its_flow():
    with checked(Job(entrypoint="project/train.py:train")):
        Path("project/train.py").unlink()
        assert refusal() is None
    assert "there is no file" in refusal()
