"""`relight check` tells what a resume has changed from what differs in any two runs."""

import gzip
import zipfile

import pytest

from relight.flows.starting.comparing import Result, compare
from relight.job.model import Job
from relight.run.model import Run
from tests.runtime.files.test_code import write


def result(folder, files=(), reports=(), last_step=9):
    write(folder, files := dict(files))
    return Result(Run(run_id="r"), last_step, dict(reports), folder, set(files))


def findings(one, other):
    return compare(Job(entrypoint="train.py"), one, other)


@pytest.mark.parametrize(
    ("name", "unbroken", "killed", "is_excused"),
    [
        ("steps.csv", "1\n2\n3\n", "1\n2\n2\n3\n", True),
        ("steps.csv", "1\n2\n3\n", "2\n3\n", False),
        ("steps.csv", "1\n2\n3\n", "1\n2\n7\n3\n", False),
        ("labels.txt", "0\n1\n1\n", "0\n1\n0\n", False),
        ("train.log", "began", "resumed", True),
        ("lightning_logs/version_0/metrics.csv", "1\n2\n", "1\n", True),
        ("catalog.txt", "one", "two", False),
        ("a.json", '{"train_time": 0}', '{"train_time": 1}', True),
        ("a.json", '{"lifetime": 0}', '{"lifetime": 1}', False),
    ],
)
def test_only_logs_and_times_may_differ(tmp_path, name, unbroken, killed, is_excused):
    runs = result(tmp_path / "a", {name: unbroken}), result(tmp_path / "b", {name: killed})
    assert [each.is_excused for each in findings(*runs)] == [is_excused]


def test_files_named_after_the_time_do_not_hide_one_that_is_missing(tmp_path):
    unbroken = result(tmp_path / "a", {"1001.txt": "", "epoch1.txt": ""})
    again = result(tmp_path / "b", {"1002.txt": "", "epoch1.txt": ""})
    killed = result(tmp_path / "c", {"1003.txt": "", "1004.txt": ""})

    noise = {each.subject for each in findings(unbroken, again)}
    real = [each for each in findings(unbroken, killed) if each.subject not in noise]
    assert [each.difference.file for each in real] == ["epoch1.txt"]


def test_the_time_in_an_archive_is_no_difference(tmp_path):
    runs = [result(tmp_path / name, {"a.zip": "", "a.gz": ""}) for name in "ab"]
    for number, run in enumerate(runs):
        (run.folder / "a.gz").write_bytes(gzip.compress(b"same", mtime=number))
        with zipfile.ZipFile(run.folder / "a.zip", "w") as archive:
            archive.writestr(zipfile.ZipInfo("inner", (2000 + number, 1, 1, 0, 0, 0)), "same")
    assert findings(*runs) == []


def test_the_earliest_difference_comes_first(tmp_path):
    common, again = {(1, 0, "loss"): float("nan"), (1, 0, "acc"): 1}, {(2, 0, "acc"): 1}
    one = result(tmp_path / "a", {"f": "1"}, common | {(3, 1, "text"): "a", (4, 0, "val"): 1})
    other = result(tmp_path / "b", {"f": "2"}, common | again | {(3, 1, "text"): "b"}, last_step=5)
    assert [str(each.difference) for each in findings(one, other)] == [
        "the metric text: 'a' against 'b'",
        "the metric val: only one of the runs reported it",
        "the unbroken run ended at step 9, and the other at step 5",
        "f (f): other bytes",
    ]
