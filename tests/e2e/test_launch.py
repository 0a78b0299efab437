"""Other people's scripts: what runs under python or torchrun runs here, and keeps its files."""

import gzip
import json
import os
import signal
import sys
import textwrap
import uuid
import zipfile
from pathlib import Path

import psutil
import pytest

import relight
from relight.job.model import load_job
from tests.s3 import FaultProxy, moto_server
from tests.waiting import is_alive, until

pytestmark = pytest.mark.slow

TORCHRUN = str(Path(sys.executable).with_name("torchrun"))


def write(project, files):
    for name, text in files.items():
        (project.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (project.folder / name).write_text(textwrap.dedent(text))


def launch(project, *words, code=0):
    flags = ["--cluster", project.cluster, "--run-id", project.run_id]
    return project.cli("launch", *flags, *words, code=code)


def outputs(project):
    dest = project.shared / uuid.uuid4().hex
    return relight.fetch(
        project.storage, project.run_id, dest, outputs=True, storage_options=project.storage_options
    )


def script_job(project, source, **fields):
    return project.job(source, entrypoint="train.py", **fields)


@pytest.fixture
def machines(cluster, tmp_path):
    """Adds nodes that each have a disk of their own, and room for these many workers."""

    class Machines:
        name = f"machine-{uuid.uuid4().hex[:6]}"
        demand = property(lambda self: {"CPU": 0, self.name: 1})

        def add(self, *rooms):
            disks = [{"RELIGHT_SCRATCH_DIR": str(tmp_path / uuid.uuid4().hex)} for _ in rooms]
            nodes = [
                cluster.add_node({self.name: room}, env=disk)
                for room, disk in zip(rooms, disks, strict=True)
            ]
            return {node.id: node for node in nodes}

    return Machines()


def test_a_package_runs_on_two_nodes_and_its_files_are_fetched(project, machines, tmp_path):
    machines.add(3, 3)
    (tmp_path / "disk").mkdir()
    (project.folder / "linked").symlink_to(tmp_path / "disk")
    write(
        project,
        {
            "data/words.txt": "red green",
            "pkg/__init__.py": "",
            "pkg/model.py": "def fit(text): return len(text.split())",
            "pkg/train.py": """
                import os, sys, pathlib
                from .model import fit

                if __name__ == "__main__":
                    rank, size = os.environ["RANK"], os.environ["LOCAL_WORLD_SIZE"]
                    words = fit(open("data/words.txt").read())
                    print("rank", rank, "of", size, words, sys.argv[1:])
                    if os.environ["LOCAL_RANK"] == "0":
                        os.mkdir("out")
                        pathlib.Path("out/model.pt").write_text(rank)
                        pathlib.Path("linked", rank).touch()
            """,
        },
    )
    output = launch(
        project,
        *("--nnodes=2", "--nproc_per_node=2", "--rdzv_backend=c10d", "--local-ranks-filter=1"),
        *("--set", f"resources={json.dumps(machines.demand)}", "--set", "backend=none"),
        *("-m", "pkg.train", "--set", "3"),
    )

    assert sorted(project.lines()) == [f"rank {rank} of 2 2 ['--set', '3']" for rank in range(4)]
    assert "step 0" not in output
    assert [rank for rank in range(4) if f"[rank {rank}]" in output] == [1, 3]
    assert f"relight fetch {project.run_id} outputs --outputs" in output
    project.cli("fetch", project.run_id, tmp_path / "got", "--outputs")
    got = {str(f.relative_to(tmp_path)): f.read_text() for f in tmp_path.glob("got/*/*")}
    assert got == {"got/out/model.pt": "0", "got/out/model.pt.rank2": "2"}
    assert sorted(os.listdir(tmp_path / "disk")) == ["0", "2"]
    until(lambda: not list(tmp_path.glob("*/relight-slots-*")), "the nodes' copies to be removed")


@pytest.mark.plain
def test_another_program_runs_and_is_retried(project):
    script = '#!/bin/sh\necho "$RANK $1" >> tries\ntest "$TORCHELASTIC_RESTART_COUNT" = 3\n'
    write(project, {"run.sh": script})
    (project.folder / "run.sh").chmod(0o755)
    launch(project, "--max-restarts", 3, "--set", "backend=none", "--no-python", "./run.sh", "a b")

    assert (outputs(project) / "tries").read_text() == "0 a b\n" * 4


def test_a_script_is_not_started_over_its_own_checkpoint_until_it_is_told_to_resume(project):
    source = """
        import os, pathlib, sys

        file = pathlib.Path("ckpt")
        start = int(file.read_text()) if "--resume" in sys.argv else 0
        file.write_text(str(start + 900))
        print("nice", os.nice(0))
        if not start:
            raise RuntimeError("uncorrectable ECC error")
    """
    write(project, {"train.py": source})
    flags = ["--run-id", project.run_id, "--set", "backend=none"]
    output = project.cli("launch", *flags, "train.py", code=1)

    [attempt] = project.read().attempts
    assert attempt.error.message == "uncorrectable ECC error"
    assert "--restart-args" in project.read().error.message
    assert "Attempt 1: 1 worker." in output and "no steps" not in output
    assert f"nice {os.nice(0)}" in project.lines()
    assert "is not started again" in project.cli("resume", project.run_id, code=2)
    assert (project.folder / "ckpt").read_text() == "900"

    project.cli("resume", project.run_id, "--set", "restart_args=[--resume]")
    assert (project.folder / "ckpt").read_text() == "1800"


@pytest.mark.plain
def test_a_file_that_is_not_found_is_explained(project):
    ignored = {".gitignore": "*.txt", "data/words.txt": "red"}
    write(project, {**ignored, "src/train.py": "open('data/words.txt')"})
    flags = [f"cluster={project.cluster}", f"storage={project.storage}", "backend=none"]
    job = load_job(str(project.folder / "src/train.py"), [*flags, "failure.max_failures=0"])

    assert f"Set working_dir to {project.folder}" in project.run(job).error.message
    run = project.run(job.model_copy(update={"working_dir": str(project.folder)}))
    assert f"{project.folder}/.gitignore has the rule `*.txt`" in run.error.message


@pytest.mark.parametrize("ending", ["pass", "sys.exit(3)", "raise ValueError"])
@pytest.mark.plain
def test_files_that_are_left_open_are_whole_however_the_script_ends(project, ending):
    write(project, {"helper.py": "import gzip; packed = gzip.open('rows.gz', 'wt')"})
    source = f"""
        import atexit, csv, ctypes, threading, zipfile, helper
        log, archive = csv.writer(open("losses.csv", "w")), zipfile.ZipFile("all.zip", "w")
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p

        class Summary:
            def __del__(self):
                Path("summary").write_text(json.dumps([1]))

        summary = Summary()

        def main():
            threading.Timer(0.3, Path("late").touch).start()
            log.writerows([step] for step in range(1000))
            helper.packed.write("rows")
            archive.writestr("inner", "text")
            libc.fputs(b"from C", ctypes.c_void_p(libc.fopen(b"c.txt", b"w")))
            atexit.register(lambda: (time.sleep(0.2), log.writerow(["at exit"])))
            {ending}

        main()
    """
    run = project.run(script_job(project, source, failure={"max_failures": 0}))

    assert run.status == ("FINISHED" if ending == "pass" else "ERRORED")
    files = outputs(project)
    assert (files / "losses.csv").read_text().splitlines() == [*map(str, range(1000)), "at exit"]
    assert gzip.decompress((files / "rows.gz").read_bytes()) == b"rows"
    assert zipfile.ZipFile(files / "all.zip").read("inner") == b"text"
    assert (files / "c.txt").read_text() == "from C"
    assert ((files / "summary").read_text(), (files / "late").exists()) == ("[1]", True)


@pytest.mark.parametrize(
    "entrypoint", ["spawn-loader.py:train", "train.v2.py:train", "spawn-loader.py"]
)
@pytest.mark.plain
def test_a_retry_and_its_spawned_children_run_the_code_as_it_was(project, entrypoint):
    source = """
        import multiprocessing, os, pathlib, relight
        from parts import gain, gone

        OWN = 1

        def total():
            return OWN + gain.GAIN + gone.GONE

        def train():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(total(), pool.apply(total))
            if relight.context().attempt == 1:
                for file in map(pathlib.Path, (__file__, gain.__file__)):
                    file.write_text(file.read_text().replace(" = 1", " = 100"))
                os.remove(gone.__file__)
                os._exit(1)

        if __name__ == "__main__":
            train()
    """
    name = entrypoint.partition(":")[0]
    write(project, {name: source, "parts/gain.py": "GAIN = 1", "parts/gone.py": "GONE = 1"})
    run = project.run(project.job("", entrypoint=entrypoint, failure={"max_failures": 1}))

    assert [attempt.outcome for attempt in run.attempts] == ["failed", "finished"]
    assert "GAIN = 100" in (outputs(project) / "parts/gain.py").read_text()
    assert [line for line in project.lines() if line[:1].isdigit()] == ["3 3", "3 3"]


def test_a_local_run_ignores_an_edit_and_a_proxy_and_a_resume_takes_the_edit(project):
    source = """
        GAIN = 1

        def train():
            note(gain=GAIN, proxy=[os.environ.get(n) for n in ("HTTP_PROXY", "NO_PROXY")])
            if on(0):
                file = Path(__file__)
                file.write_text(file.read_text().replace("\\nGAIN = 1\\n", "\\nGAIN = 100\\n"))
                die()
            assert GAIN == 100
    """
    project.job(source, cluster="local", failure={"max_failures": 1})
    project.env = {"HTTP_PROXY": "http://127.0.0.1:9", "NO_PROXY": "example.test", "no_proxy": ""}
    output = project.cli("run", "job.yaml", "--run-id", project.run_id, code=1)
    assert "GAIN = 100\n" in (project.folder / "train.py").read_text()
    assert "code has changed" not in output

    assert "The code has changed" in project.cli("resume", project.run_id)
    assert [note["gain"] for note in project.notes("gain")] == [1, 1, 100]
    assert project.notes("proxy")[0]["proxy"] == ["http://127.0.0.1:9", "example.test"]


def test_a_script_goes_on_from_its_own_file_after_its_node_is_lost(project, machines):
    nodes = machines.add(1, 1)
    source = """
        start = int(Path("ckpt").read_text()) if Path("ckpt").exists() else 0
        note(start=start)
        Path("ckpt").write_text(str(start + 7))
        if not start:
            time.sleep(600)
    """

    def lose_the_node():
        until(lambda: list(Path(project.storage).glob("*/outputs/*/manifest.json")), "the file")
        nodes[project.notes("start")[0]["node"]].crash()

    job = script_job(project, source, resources=machines.demand, failure={"max_failures": 1})
    run = project.run(job, lose_the_node)

    assert run.attempts[0].error.type == "WorkerLost"
    first, second = project.notes("start")
    assert (first["node"] != second["node"], second["start"]) == (True, 7)
    assert (outputs(project) / "ckpt").read_text() == "14"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_files_are_stored_when_the_owner_is_killed_or_cancelled(project, number):
    source = """
        model = open("model", "w")  # while it is open, only the run's end stores it
        model.write("x" * 100_000_000)
        model.flush()
        note(folder=os.getcwd())
        time.sleep(600)
    """
    script_job(project, source)
    owner = project.start_run()
    [note] = until(lambda: project.notes("folder"))
    family = psutil.Process(owner.pid).children(recursive=True)

    owner.send_signal(number)

    assert owner.wait() == {signal.SIGKILL: -9, signal.SIGTERM: 130}[number]
    until(lambda: not Path(note["folder"]).exists(), "the node's copy to be removed")
    assert (outputs(project) / "model").stat().st_size == 100_000_000
    assert not any(is_alive(process.pid) for process in family)


def test_a_node_that_is_lost_while_it_stores_the_result_fails_the_attempt(project, machines):
    nodes = machines.add(1, 1)
    with moto_server() as s3, FaultProxy(s3) as proxy:
        project.storage, project.storage_options = s3.new_bucket(), proxy.options
        stuck = proxy.inject("hang", method="PUT", path="/outputs/", times=1)

        def lose_the_node():
            until(lambda: stuck.fired and not is_alive(project.notes("done")[0]["pid"]))
            nodes[project.notes("done")[0]["node"]].crash()

        source = "note(done=True); Path('model').write_text('weights')"
        job = script_job(project, source, resources=machines.demand, failure={"max_failures": 1})
        run = project.run(job, lose_the_node)

        assert [attempt.outcome for attempt in run.attempts] == ["failed", "finished"]
        assert (outputs(project) / "model").read_text() == "weights"


def test_files_that_storage_refuses_stay_on_the_node_and_the_run_says_so(project, machines):
    machines.add(1)
    with moto_server() as s3, FaultProxy(s3) as proxy:
        project.storage, project.storage_options = s3.new_bucket(), proxy.options
        refusal = proxy.inject("403", method="PUT", path="/outputs/")
        source = "note(at=os.getcwd()); Path('model').touch()"
        run = project.run(script_job(project, source, resources=machines.demand))

    folder = project.notes("at")[0]["at"]
    assert (refusal.fired > 0, run.status) == (True, "FINISHED")
    assert f"in {folder}" in run.unstored[0] and Path(folder, "model").exists()


def test_files_past_the_limit_stay_and_the_summary_says_where(project, machines):
    machines.add(1)
    source = "Path('large').write_bytes(bytes(2000)); Path('small').touch(); note(at=os.getcwd())"
    script_job(project, source, max_output_bytes="1KiB", resources=machines.demand)
    summary = project.cli("run", "job.yaml", "--run-id", project.run_id).partition("\nOutputs\n")[2]

    folder = project.notes("at")[0]["at"]
    assert f"on {os.uname().nodename} in {folder}" in summary
    assert (os.listdir(outputs(project)), Path(folder, "large").exists()) == (["small"], True)


@pytest.mark.plain
def test_a_scripts_saves_show_as_its_step_and_as_curves(project):
    source = "for step in (10, 20, 30): save(step, metrics={'accuracy': step / 100})"
    script_job(project, source)
    output = project.cli("run", "job.yaml", "--run-id", project.run_id)

    assert "finished at step 30" in output and "FINISHED at step 30" in output
    assert "step 0" not in output
    assert "accuracy by step" in project.cli("show", project.run_id)


@pytest.mark.plain
def test_under_plain_torchrun_the_calls_follow_its_ranks(project):
    source = """
        import torch, torch.distributed as dist

        dist.init_process_group("gloo")
        state, sampler = relight.State(model=torch.nn.Linear(1, 1)), relight.Sampler(8, 8)
        for step in state.steps(1):
            note(size=relight.context().world_size, rows=sampler.indices(step))
    """
    script_job(project, source)
    project.env["GLOO_SOCKET_IFNAME"] = "lo"
    flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    project.cli(*flags, "train.py", program=TORCHRUN)

    notes = project.notes("rows")
    assert sorted((note["rank"], note["size"]) for note in notes) == [(0, 2), (1, 2)]
    assert sorted(row for note in notes for row in note["rows"]) == list(range(8))
