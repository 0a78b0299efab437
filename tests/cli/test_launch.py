"""`relight launch` reads torchrun's command line. No Ray is started."""

import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from relight.cli import torchrun
from relight.job import devices
from relight.job.model import load_job
from tests.cli.stored_runs import recovered


@pytest.fixture
def started(relight, monkeypatch):
    launch = Mock(return_value=recovered("runs", "done"))
    monkeypatch.setitem(
        sys.modules, "relight.flows.starting.launch", SimpleNamespace(launch=launch)
    )
    monkeypatch.setattr(devices, "cores", lambda: 6)
    monkeypatch.setattr(devices, "gpus", lambda: 0)
    for name in ("src/train.py", "src/__main__.py", "run.sh", "train"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("print('training')")
    Path("run.sh").chmod(0o755)
    return launch


@pytest.fixture
def job_of(relight, started):
    def job_of(words):
        result = relight("launch", *(words.split() if isinstance(words, str) else words))
        assert result.code == 0, result.err
        return started.call_args.args[0]

    return job_of


def test_every_flag_of_torchruns_is_known():
    from torch.distributed.run import get_args_parser

    for action in get_args_parser()._actions:
        for spelling in set(action.option_strings) - {"-h", "--help"}:
            value = [] if action.nargs == 0 else ["1"]
            assert torchrun.parse([spelling, *value, "train.py"]).target == "train.py"


@pytest.mark.parametrize(
    "flags", ["--nproc-per-node 3", "--nproc_per_node=3", "--nproc=3", "--nnodes 1 --nproc 3"]
)
def test_each_spelling_gives_one_node_in_the_current_folder(job_of, flags, tmp_path):
    job = job_of(f"{flags} src/train.py")
    assert (job.workers.min, job.workers.max, job.workers.per_node) == (3, 3, 3)
    assert (job.entrypoint, job.working_dir) == (f"{tmp_path}/src/train.py", str(tmp_path))


@pytest.mark.parametrize(
    ("word", "gpus", "workers", "resources"),
    [
        ("cpu", 4, 6, {"CPU": 1}),
        ("auto", 0, 6, {"CPU": 1}),
        ("auto", 4, 4, {"CPU": 1, "GPU": 1}),
        ("gpu", 4, 4, {"CPU": 1, "GPU": 1}),
        ("2", 4, 2, {"CPU": 1, "GPU": 1}),
        ("5", 2, 5, {"CPU": 1, "GPU": 0.333}),
        ("1", 0, 1, {"CPU": 6}),
    ],
)
def test_workers_are_counted_as_torchrun_does(job_of, monkeypatch, word, gpus, workers, resources):
    monkeypatch.setattr(devices, "gpus", lambda: gpus)
    job = job_of(f"--nproc-per-node {word} src/train.py")
    assert (job.workers.max, job.resources) == (workers, resources)


def test_all_that_follows_the_script_is_the_scripts(job_of):
    args = ["--help", "--set", "a=1", "-m", "--nnodes", "a b", "", "--", "007"]
    assert job_of(["src/train.py", *args]).args == args


@pytest.mark.parametrize(
    ("words", "entrypoint", "name"),
    [
        ("-m src.train", "-m src.train", "train"),
        ("--module src", "-m src", "src"),
        ("--no-python ./run.sh", "--no-python {}/run.sh", "run"),
        ("--no_python sh run.sh", "--no-python sh", "sh"),
        ("train", "python {}/train", "train"),
    ],
)
def test_modules_programs_and_scripts_of_any_name(job_of, tmp_path, words, entrypoint, name):
    job = job_of(words)
    assert (job.entrypoint, job.name) == (entrypoint.format(tmp_path), name)


def test_a_job_file_says_the_same(job_of, monkeypatch):
    monkeypatch.setattr(devices, "gpus", lambda: 4)
    Path("job.yaml").write_text(
        "entrypoint: -m src.train\nargs: [--lr, 0.10]\nworking_dir: .\ncluster: auto\n"
        "workers: {nodes: '2:3', per_node: gpu}\n"
        "failure: {max_failures: 5, max_failures_without_progress: null}\n"
    )
    flags = "--nnodes 2:3 --nproc-per-node gpu --max_restarts 5 --cluster auto"
    job = job_of(f"{flags} -m src.train --lr 0.10")

    assert job == load_job("job.yaml")
    assert list(job.workers.sizes) == [8, 12]


def test_its_own_flags_and_torchruns_variables(job_of, started, monkeypatch, tmp_path):
    monkeypatch.setenv("PET_NPROC_PER_NODE", "2")
    job = job_of("--run-id 007 --storage out --set env.A=1 --set env.B=2 --role actor train")
    assert (job.workers.max, job.storage) == (2, f"{tmp_path}/out")
    assert job.env == {"A": "1", "B": "2", "ROLE_NAME": "actor"}
    assert started.call_args.args[1] == "007"


def test_needless_flags_are_named_in_one_line(relight, started):
    flags = "--standalone --rdzv_backend c10d --rdzv-endpoint=a:1 --node_rank 0"
    [line] = [x for x in relight("launch", *flags.split(), "train").out.split("\n") if "use" in x]
    assert line.endswith("--standalone, --rdzv-backend, --rdzv-endpoint, --node-rank.")


def test_the_masters_place_and_the_restart_args_reach_the_job(job_of):
    flags = ["--master_addr=localhost", "--master_port=29611", "--restart-args", "--from 'a b' -r"]
    job = job_of([*flags, "train", "--lr", "1"])
    assert job.env == {"MASTER_ADDR": "localhost", "MASTER_PORT": "29611"}
    assert (job.args, job.restart_args) == (["--lr", "1"], ["--from", "a b", "-r"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--nproc-per-nod3 2 train", "no flag --nproc-per-nod3. Did you mean --nproc-per-node?"),
        ("--epochs 2 train", "no flag --epochs"),
        ("-x train", "no flag -x"),
        ("--rdzv 1 train", "--rdzv could be --rdzv-backend or"),
        ("--log-dir logs train", "--log-dir cannot be honoured"),
        ("-r3 train", "--redirects cannot be honoured"),
        ("--virtual_local_rank train", "--virtual-local-rank cannot be honoured"),
        ("--node-rank 1 --nnodes 2 train", "--node-rank 1 cannot be honoured"),
        ("--nnodes 2 train", "--nnodes 2 needs a Ray cluster"),
        ("--nnodes 3:2 --cluster auto train", "--nnodes 3:2 cannot be used"),
        ("--nnodes two train", "--nnodes two cannot be used"),
        ("--nproc-per-node 0 train", "--nproc-per-node 0 cannot be used"),
        ("--nproc-per-node xpu train", "--nproc-per-node xpu cannot be used"),
        ("--nproc-per-node gpu train", "this machine has no GPU"),
        ("--max-restarts -1 train", "--max-restarts -1 cannot be used"),
        ("--local-ranks-filter all train", "--local-ranks-filter takes numbers"),
        ("--standalone=yes train", "--standalone takes no value"),
        ("-m --no-python train", "Choose one"),
        ("--master-port 70000 train", "--master-port takes a port's number"),
        ("--restart-args 'a train", "--restart-args cannot be split"),
        ("--nnodes", "--nnodes needs a value"),
        ("--standalone", "nothing to launch"),
        ("src/trian.py", "Did you mean train.py?"),
        ("-m absent.train", "no module absent"),
        ("-m src.trian", "no module src.trian"),
        ("--no-python run.sh", "write ./run.sh"),
        ("--no-python ./train", "not executable"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(relight, started, words, message):
    result = relight("launch", *words.split())
    assert (result.code, started.called) == (2, False)
    assert message in result.err
