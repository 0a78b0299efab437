"""A sweep beside Ray Tune's, and what an evaluation beside training costs."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import psutil

import relight
from benchmarks.figures import Figure
from benchmarks.runners import trials
from benchmarks.sitting import Sitting
from benchmarks.training import RELIGHT
from tests.waiting import until

TUNE, PLAIN_TUNE = "Ray Tune, reusing actors", "Ray Tune, by default"
NEIGHBOUR = "beside a busy process"
WAIT_S = 600
BESIDE = """
import time, torch, relight

def train(config):
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
    optimizer, times = torch.optim.AdamW(model.parameters()), []
    for step in relight.State(model=model, optimizer=optimizer).steps(config["steps"]):
        optimizer.zero_grad()
        model(torch.randn(128, 1024)).square().mean().backward()
        optimizer.step()
        times.append(time.monotonic())
    half = len(times) // 2  # by when the evaluation's worker is up
    relight.report({"step_ms": 1e3 * (times[-1] - times[half]) / (half - 1)}, step=step)

def score(checkpoint, config):
    weights = relight.State.read(checkpoint, "model")["0.weight"]
    return {"norm": sum((weights @ weights).norm().item() for _ in range(30))}

while __name__ == "__main__":
    torch.ones(1024, 1024) @ torch.ones(1024, 1024)
"""


class Sweep:
    """The same command starts it, and goes on with it after a kill."""

    def __init__(self, system: str, sitting: Sitting, folder: Path, **settings: object) -> None:
        self.folder, self._env = folder, sitting.env
        (folder / "steps").touch()
        self._command = [
            sys.executable,
            trials.__file__,
            str(folder),
            *["--reuse"] * (system == TUNE),
        ]
        if system == RELIGHT:
            space = {"config.lr": {"grid": trials.RATES}}
            job = {
                "entrypoint": f"{trials.__file__}:under_relight",
                "cluster": sitting.cluster.address,
                "config": {"folder": str(folder)},
                "sweep": {"metric": "loss", "space": space, "parallel": trials.PARALLEL},
                **settings,
            }
            (folder / "job.yaml").write_text(json.dumps(job))
            self._command = [sys.executable, "-m", "relight", "sweep", "job.yaml"]
        self.start()

    def start(self) -> None:
        with (self.folder / "output").open("a") as output:
            options = {"cwd": self.folder, "env": self._env, "stdout": output, "stderr": output}
            self.process = subprocess.Popen(self._command, **options)

    def latest(self) -> dict[str, tuple[int, int]]:
        """Of each trial that has begun, its process and its step."""
        rows = map(str.split, (self.folder / "steps").read_text().split("\n")[:-1])
        return {rate: (int(pid), int(step)) for pid, rate, step in rows}

    def kill_midway(self) -> None:
        """The driver and two trials, once half of them are done."""

        def victims() -> list[int]:
            running = [pid for pid, step in self.latest().values() if step < trials.STEPS - 50]
            return running if len(running) == 2 and len(self.latest()) >= 9 else []

        for pid in (*until(victims, "two trials", WAIT_S), self.process.pid):
            os.kill(pid, signal.SIGKILL)
        self.process.wait()
        self.start()

    def finish(self) -> None:
        assert self.process.wait(WAIT_S) == 0, (self.folder / "output").read_text()
        assert [step for _, step in self.latest().values()] == [trials.STEPS] * len(trials.RATES)


@contextmanager
def _folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def sweep(sitting: Sitting) -> Iterator[Figure]:
    """16 trials, two at a time, from the command's start to its end. Ray and Prefect are up."""
    systems = [RELIGHT, TUNE, PLAIN_TUNE]
    calm_s = {system: [] for system in systems}
    struck_s = {RELIGHT: [], TUNE: []}  # by default, Tune's trials start too slowly to overlap
    for system in systems * min(sitting.repeats, 2):
        for times_s in (each for each in (calm_s, struck_s) if system in each):
            sitting.until_free()
            with _folder() as folder:
                began, running = time.monotonic(), Sweep(system, sitting, folder)
                if times_s is struck_s:
                    running.kill_midway()
                running.finish()
                times_s[system].append(time.monotonic() - began)
    added_s = {name: [s - median(calm_s[name]) for s in struck_s[name]] for name in struck_s}
    yield Figure("A sweep of 16 short trials", "s", calm_s).at_most(1, TUNE)
    yield Figure("What a kill of its driver and two trials adds", "s", added_s).at_most(0.5, TUNE)


def trial_memory(sitting: Sitting) -> Iterator[Figure]:
    """The sweep's process with its drivers, at two sizes. Shared pages count once."""
    sizes_mb = {}
    for parallel in (1, 4):
        sitting.until_free()
        settings = {"metric": "loss", "space": {"config.lr": {"grid": trials.RATES}}}
        with _folder() as folder:
            settings |= {"parallel": parallel}
            running = Sweep(RELIGHT, sitting, folder, sweep=settings, resources={"CPU": 0.5})
            until(lambda: len(running.latest()) > 2 * parallel, "trials", WAIT_S)  # noqa: B023
            controller = psutil.Process(running.process.pid)
            sizes = [p.memory_full_info().pss / 2**20 for p in (controller, *controller.children())]
            sizes_mb[parallel] = sizes[0], sum(sizes[1:])
            running.process.terminate()
            running.process.wait(WAIT_S)
    controller_mb, drivers_mb = ((b - a) / 3 for a, b in zip(*sizes_mb.values(), strict=True))
    samples = {"in the controller": [controller_mb], "in its Ray driver": [drivers_mb]}
    yield Figure("Memory for each running trial", "MB", samples)


def evaluation(sitting: Sitting) -> Iterator[Figure]:
    """One worker trains and saves every 20 steps, while the other core scores or is idle.

    In a third row a plain process keeps it busy, which shows what the cores cost each other.
    """
    steps_ms: dict[str, list[float]] = {"with evaluate": [], "without": [], NEIGHBOUR: []}
    for label in list(steps_ms) * sitting.repeats:
        sitting.until_free()
        with _folder() as folder, ExitStack() as held:
            (folder / "beside.py").write_text(BESIDE)
            changes = ["config.steps=400", "checkpoint.every_steps=20"]
            changes += ["evaluate.entrypoint=beside.py:score"] * (label == "with evaluate")
            if label == NEIGHBOUR:
                neighbour = subprocess.Popen([sys.executable, "beside.py"], cwd=folder)
                held.enter_context(neighbour)
                held.callback(neighbour.kill)
            command = [sys.executable, "-m", "relight", "run", "beside.py:train", "--run-id", "a"]
            command += ["--cluster", sitting.cluster.address, *(f"--set={c}" for c in changes)]
            subprocess.run(command, cwd=folder, env=sitting.env, check=True, capture_output=True)
            metrics = relight.read_metrics(folder / "runs", "a")
            assert label != "with evaluate" or len(metrics["norm"]) > 5
            steps_ms[label].append(metrics["step_ms"][0][1])
    yield Figure("A step beside an evaluation", "ms", steps_ms).at_most(1.02, "without")
