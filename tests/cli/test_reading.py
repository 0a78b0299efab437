import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from relight.cli.views.plot import plot
from relight.cli.views.terminal import Terminal
from relight.run import records
from relight.run.model import Pulse
from relight.storage.runlog.heartbeat import Heartbeat
from tests.cli.stored_runs import claim, errored, failed_once, recovered

SPELT_OUT = r"[bold]:smile: [/oops] \x1b]0;title\x07"


def test_ls_lists_runs_newest_first(relight):
    assert "no runs" in relight("ls").out
    recovered("runs", "007")
    errored("runs", "b [1]")
    rows = relight("ls").out.splitlines()
    assert rows[1].split()[:5] == ["b", "[1]", "ERRORED", "16", "1"]
    assert rows[2].split()[:4] == ["007", "FINISHED", "30", "2"]
    assert [run["run_id"] for run in json.loads(relight("ls", "--json").out)] == ["b [1]", "007"]


def test_the_storage_comes_from_the_flag_or_else_the_environment(relight, monkeypatch):
    recovered("elsewhere", "a")
    monkeypatch.setenv("RELIGHT_STORAGE", "elsewhere")
    assert relight("show", "a").code == 0
    assert relight("show", "a", "--storage", "runs").code == 2


def test_show_lists_the_attempts_of_a_recovery(relight):
    recovered("runs", "a")
    out = relight("show", "a").out
    for fact in (
        "a  FINISHED at step 30",
        "steps 1-16   failed",
        f"ValueError on rank 1: bad batch {SPELT_OUT}",
        "as a consequence, rank 0's collective broke",
        "recovered in 1.50 s from step to step, with 6 steps to redo",
        "loss by step",
        "config   lr 1",
        "goodput  60%",
    ):
        assert fact in out


def test_show_gives_the_traceback_and_a_command_that_can_be_pasted(relight, tmp_path):
    errored("my runs", "it's")
    out = relight("show", "it's", "--storage", "my runs", "--storage-option", "token=hunter2").out
    assert 'File "train.py", line 7' in out
    assert "hunter2" not in out
    command = ["relight", "resume", "it's", "--storage", f"{tmp_path}/my runs"]
    assert shlex.split(out.splitlines()[-1])[:5] == command


def test_show_says_why_a_checkpoint_is_set_aside(relight):
    log = failed_once("runs", "a")
    log.append(records.Damaged(commit=log.run.checkpoints[0].index, problem="model.pt is missing"))
    assert "step 10 is set aside, as damaged: model.pt is missing" in relight("show", "a").out


def test_a_live_run_shows_its_stacks_and_what_it_waits_for(relight):
    pulse = Pulse(waiting_for="2 GPU")
    with Heartbeat(
        claim("runs", "a"), pulse=lambda: pulse, stacks=lambda: "rank 0 is in all_reduce"
    ):
        assert relight("stacks", "a").out == "rank 0 is in all_reduce\n"
        out = relight("show", "a").out
    assert "waiting for    2 GPU" in out
    assert "last progress  none yet" in out
    assert "relight stacks a" in out


@pytest.mark.parametrize(
    ("words", "hint"),
    [(["logs", "a", "--rank", 2], "at most 2 workers"), (["show", "runs/a/"], "has the id 'a'")],
)
def test_a_near_miss_gets_a_hint(relight, words, hint):
    recovered("runs", "a")
    result = relight(*words)
    assert result.code == 2 and hint in result.err


def test_json_is_strict_and_leaves_out_file_lists(relight):
    recovered("runs", "a")
    run = json.loads(relight("show", "a", "--json").out, parse_constant=pytest.fail)
    assert (run["status"], run["step"], run["metrics"]) == ("FINISHED", 30, {"loss": "NaN"})
    assert run["attempts"][0]["error"]["rank"] == 1
    assert [sorted({"url", "files"} & set(c)) for c in run["checkpoints"]] == [["url"], ["url"]]


@pytest.mark.parametrize(
    "curve", [{5: 1.0}, {1: 0, 2: 0}, {1: -9e99, 10**12: 1e-300}, dict.fromkeys(range(9999), 0.1)]
)
def test_any_curve_is_drawn_within_its_width(curve):
    (terminal := Terminal()).width = 62
    for curves in ([list(curve.items())], [list(curve.items()), [], [(3, float("nan")), (4, 1)]]):
        assert max(line.cell_len for line in plot("x", curves, terminal)) == 62


def test_logs_are_filtered_by_rank_and_attempt(relight):
    recovered("runs", "a")
    assert relight("logs", "a", "--follow").out.count("hello") == 4
    out = relight("logs", "a", "--rank", 0, "--attempt", 2).out
    assert out == f"[rank 0] hello from 2.0 {SPELT_OUT}\n"


def test_verify_names_each_bad_file(relight):
    run = recovered("runs", "a")
    assert relight("verify", "a").code == 0
    Path(run.checkpoints[0].url, "model.pt").write_text("weights at 99")
    result = relight("verify", "a")
    assert result.code == 1
    assert "step 10: model.pt" in result.out


@pytest.mark.parametrize(
    "command",
    [
        "shwo a",
        "show",
        "show absent",
        "show ../a",
        "show a --metric absent",
        "show a --storage-option oops",
        "logs a --rank x",
        "logs a --attempt 9",
        "stacks a",
        "drain --within nan",
        "run absent.yaml",
        "run absent.py:train",
        "run json:dumps --workers 0",
        "resume absent",
        "resume a --set failure.max_failure=1",
    ],
)
def test_a_mistake_is_refused_in_a_line_or_two(relight, command):
    recovered("runs", "a")
    result = relight(*command.split())
    assert (result.code, result.out) == (2, "")
    assert 1 <= len(result.err.splitlines()) <= 2


@pytest.mark.parametrize(
    ("command", "unwanted"),
    [("--help", "pydantic fsspec"), ("ls", "ray prefect"), ("show a", "ray prefect torch")],
)
def test_light_commands_load_no_heavy_library(relight, command, unwanted):
    recovered("runs", "a")
    python = [sys.executable, "-X", "importtime", "-m", "relight", *command.split()]
    imports = subprocess.run(python, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "cyclopts" in loaded
    assert not loaded & set(unwanted.split())


@pytest.mark.parametrize("command", ["logs", "show"])
def test_a_reader_that_has_gone_causes_no_noise(relight, command):
    recovered("runs", "a")
    read_end, write_end = os.pipe()
    os.close(read_end)
    python = [sys.executable, "-m", "relight", command, "a"]
    assert subprocess.run(python, stdout=write_end, stderr=subprocess.PIPE).stderr == b""
    os.close(write_end)
