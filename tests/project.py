"""A user's project folder: write a training function, run it, and read what it did."""

import json
import os
import subprocess
import sys
import textwrap
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import relight
from relight.errors import RunNotFound
from relight.flows.starting.launch import launch
from relight.runtime.controller.reporter import Watcher
from relight.storage import journal
from relight.storage.store import Store
from tests.waiting import kill_family, until

RELIGHT = str(Path(sys.executable).with_name("relight"))

PRELUDE = '''
import contextlib, json, os, signal, sys, tempfile, time
from pathlib import Path

import relight

SHARED = Path({shared!r})


def note(**fields):
    """The trainer's own record, apart from anything that relight keeps."""
    context = relight.context()
    where = dict(rank=context.rank, attempt=context.attempt, pid=os.getpid(), node=context.node_id)
    with open(SHARED / "notes", "a") as notes:
        notes.write(json.dumps(where | fields) + "\\n")


def on(rank, attempt=1):
    return (relight.context().rank, relight.context().attempt) == (rank, attempt)


def flag(name):
    return (SHARED / name).exists()


def wait_for(name):
    while not flag(name):
        time.sleep(0.02)


def die():
    note(died=True)
    os.kill(os.getpid(), signal.SIGKILL)


def save(step, files=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in ({{"step": step}} if files is None else files).items():
            Path(folder, name).write_text(str(text))
        relight.save(folder, step=step, **options)


def resumed():
    checkpoint = relight.restore()
    return int((checkpoint.path / "step").read_text()) if checkpoint else 0


def last_step(step):
    """One for all ranks, or one of them could return just short of a save that another takes."""
    agreed = SHARED / f"last-step-{{relight.context().attempt}}"
    if not agreed.is_symlink():
        notes = map(json.loads, (SHARED / "notes").read_text().split("\\n")[:-1])
        steps = [n.get("step", 0) for n in notes if n["attempt"] == relight.context().attempt]
        with contextlib.suppress(FileExistsError):
            agreed.symlink_to(str(max([step, *steps]) + 1))
    return int(agreed.readlink().name)


def loop(each_step=lambda step: None):
    """Take steps, saving when asked, until the flag `finish` is up."""
    step = resumed()
    while not (flag("finish") and step >= last_step(step)):
        step += 1
        each_step(step)
        time.sleep(0.02)
        note(step=step)
        relight.report({{"loss": 1 / step}}, step=step)
        if relight.should_save(step):
            save(step, sharded=True)

'''


class Recorder(Watcher):
    def __init__(self):
        self.events, self.said, self.waits = [], [], []

    def event(self, event):
        self.events.append(event)

    def say(self, text):
        self.said.append(text)

    def waiting(self, what):
        self.waits.append(what or "")

    @property
    def warnings(self):
        return [event.message for event in self.events if event.kind == "warning"]


class Project:
    shows_output = True
    """At its end. pytest passes that on if the test failed."""

    def __init__(self, folder, cluster, api_url):
        self.folder, self.shared = folder / "code", folder / "shared"
        self.folder.mkdir()
        self.shared.mkdir()
        (self.shared / "notes").touch()
        self.storage, self.storage_options = str(folder / "runs"), {}
        self.run_id = f"run-{uuid.uuid4().hex[:8]}"
        self.cluster = cluster
        self.env = {"PREFECT_API_URL": api_url} if api_url else {}
        self.watcher = Recorder()
        self._processes = []
        self._thread = ThreadPoolExecutor(1)

    def job(self, source, **fields):
        """Write train.py, with the prelude above, and job.yaml. Default: `backend: none`."""
        code = PRELUDE.format(shared=str(self.shared)) + textwrap.dedent(source)
        (self.folder / "train.py").write_text(code)
        fields = {
            "entrypoint": "train.py:train",
            "storage": self.storage,
            "storage_options": self.storage_options,
            "cluster": self.cluster,
            "backend": "none",
            **fields,
        }
        (self.folder / "job.yaml").write_text(json.dumps(fields))
        return relight.Job(**fields).anchored(self.folder)

    def run(self, job, meanwhile=None, **options):
        """Run the flow in this process. `meanwhile` acts on the run from another thread."""

        def act():
            try:
                meanwhile()
            except BaseException:
                relight.cancel(self.storage, self.run_id, storage_options=self.storage_options)
                raise

        acting = meanwhile and self._thread.submit(act)
        run = launch(job, self.run_id, watcher=self.watcher, **options)
        if acting:
            acting.result(timeout=60)
        return run

    def start(self, *arguments, program=RELIGHT, **options):
        """Start a command, as a shell would. Its output is in `.output()`."""
        log = self.shared / f"output-{len(self._processes)}"
        env = {**os.environ, "RELIGHT_STORAGE": self.storage, **self.env}
        with log.open("w") as file:
            process = self._spawn(program, list(map(str, arguments)), env, file, **options)
        process.output = log.read_text
        self._processes.append(process)
        return process

    def _spawn(self, program, arguments, env, file, **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        return subprocess.Popen(
            [program, *arguments],
            cwd=self.folder,
            env=env,
            start_new_session=True,
            **streams | options,
        )

    def start_run(self):
        return self.start("run", "job.yaml", "--run-id", self.run_id)

    def cli(self, *arguments, code=0, program=RELIGHT):
        """Run a command to its end, check its exit code, and return its output."""
        process = self.start(*arguments, program=program)
        assert process.wait(240) == code, process.output()
        return process.output()

    def read(self, run_id=None):
        """The stored run, or None."""
        try:
            options = self.storage_options
            return relight.read_run(self.storage, run_id or self.run_id, storage_options=options)
        except RunNotFound:
            return None

    def until(self, condition, what="the run"):
        """Wait until the condition holds for the stored run, and return that."""
        return until(lambda: (run := self.read()) and condition(run) and run, what)

    def notes(self, *keys, **values):
        """The trainers' notes that have these keys and values."""
        notes = map(json.loads, (self.shared / "notes").read_text().split("\n")[:-1])
        return [n for n in notes if n.keys() >= {*keys} and values.items() <= n.items()]

    def steps(self, **values):
        return [note["step"] for note in self.notes("step", **values)]

    def assert_each_step_was_taken_once(self, rank=0):
        steps = self.steps(rank=rank)  # read once, as the rank may still be training
        assert steps and steps == list(range(1, len(steps) + 1))

    def until_training(self, attempt=1, steps=3, rank=0):
        until(lambda: len(self.steps(attempt=attempt, rank=rank)) >= steps, f"attempt {attempt}")

    def raise_flag(self, name):
        (self.shared / name).touch()

    def lines(self, **which):
        store = Store(self.storage, self.storage_options).at(self.run_id)
        return [line.text for line in journal.read_lines(store, **which)]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._thread.shutdown(wait=False)
        for process in self._processes:
            if process.poll() is None:
                kill_family(process.pid)
            process.wait()
            if self.shows_output:
                print(f"--- {process.args}\n{process.output()[-6000:]}")
        if run := "://" not in self.storage and self.read():
            print(
                run.status, run.error, *(f"\n{a.outcome} {a.error} {a.note}" for a in run.attempts)
            )
