"""A terminal that closes, a shell's signals, and a reader that stops reading."""

import fcntl
import os
import select
import signal
import subprocess
import termios

import pytest

from tests.project import RELIGHT
from tests.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.no_ray]

LOOP = "def train(): loop()"
RARELY = {"every_steps": 1_000_000}


def command(project):
    return [RELIGHT, "run", "job.yaml", "--run-id", project.run_id]


def assert_aborted_with_a_save(project, owner):
    assert owner.wait(120) == 130
    run = project.read()
    assert (run.status, run.saved_step) == ("ABORTED", project.steps()[-1])


def take_terminal():
    fcntl.ioctl(0, termios.TIOCSCTTY)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # even if the tests run under `nohup`


def test_a_terminal_that_closes_saves_and_stops_the_run(project):
    project.job(LOOP, checkpoint=RARELY)
    window, terminal = os.openpty()
    owner = project.start(
        *command(project)[1:],
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
        preexec_fn=take_terminal,
    )
    os.close(terminal)
    project.until_training()

    os.close(window)

    assert_aborted_with_a_save(project, owner)
    assert "SIGHUP" in project.read().attempts[0].note


def test_nohup_trains_on_and_a_scripts_background_job_takes_sigint(project):
    project.job(LOOP, checkpoint=RARELY)
    owner = project.start(
        *command(project),
        program="nohup",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),
    )
    project.until_training()

    owner.send_signal(signal.SIGHUP)
    project.until_training(steps=len(project.steps()) + 100)
    owner.send_signal(signal.SIGINT)

    assert_aborted_with_a_save(project, owner)
    assert "Ctrl-C" in project.read().attempts[0].note


def test_sigint_under_a_scripts_ampersand_stops_a_run_that_is_still_starting(project):
    project.job(LOOP)
    del project.env["PREFECT_API_URL"]
    ignoring = lambda: signal.signal(signal.SIGINT, signal.SIG_IGN)  # noqa: E731
    owner = project.start(*command(project)[1:], preexec_fn=ignoring)
    until(lambda: "Waiting for Prefect" in owner.output())

    owner.send_signal(signal.SIGINT)

    assert (owner.wait(120), project.steps()) == (130, [])


def test_training_saves_and_cancel_go_on_when_nobody_reads_the_output(project):
    source = "def train(): loop(lambda step: print('x' * 10_000))"
    project.job(source, checkpoint={"every_steps": 20})
    reader, writer = os.pipe()
    owner = project.start(*command(project)[1:], stdout=writer, stderr=subprocess.STDOUT)
    until(lambda: not select.select([], [writer], [], 0)[1], "the pipe to be full")
    full_at = project.steps()[-1]

    project.until(lambda run: run.saved_step > full_at + 60, "saves while the pipe is full")
    project.cli("cancel", project.run_id)

    assert_aborted_with_a_save(project, owner)
    os.close(reader)
    os.close(writer)
