"""`relight.cached`: once on a node, copy-on-write, and clear about what it cannot keep."""

import os
import random
import textwrap
import threading
from collections import Counter

import numpy as np
import psutil
import pytest
import torch

import relight
from relight.runtime.trainer import cache
from relight.runtime.trainer.cache import Cache
from relight.runtime.trainer.cache_keys import NotKept
from relight.runtime.trainer.memory import limit_bytes
from relight.training.session import Session, install
from tests import plain_cluster
from tests.project import Project


@pytest.fixture
def results(tmp_path):
    held = []

    def keep(fd, link):
        held.append(os.dup(fd))
        link.unlink(missing_ok=True)
        link.symlink_to(f"/proc/{os.getpid()}/fd/{held[-1]}")

    yield Cache(tmp_path / "cached", keep), held
    for fd in held:
        os.close(fd)


def test_it_runs_once_on_a_node_across_ranks_and_attempts(tmp_path):
    with Project(tmp_path, "local", None) as project:
        job = project.job(
            """
            @relight.cached
            def load(size, name="train"):
                note(loaded=[size, name])
                return list(range(size))

            def train():
                note(sums=[sum(load(4)), sum(load(size=4, name="train")), sum(load(5))])
                while on(1) and (SHARED / "notes").read_text().count("sums") < 3:
                    time.sleep(0.02)
                if on(1):
                    die()
            """,
            workers=3,
        )
        run = plain_cluster.run(job, project.run_id, nodes=["one", "one", "other"])

        assert project.notes("died") and len(run.attempts) == 2
        assert [note["sums"] for note in project.notes("sums", attempt=2)] == [[6, 6, 10]] * 3
        loads = Counter((note["node"], *note["loaded"]) for note in project.notes("loaded"))
        assert loads == {(node, size, "train"): 1 for node in ("one", "other") for size in (4, 5)}


def test_a_result_that_each_attempt_makes_anew_does_not_pile_up(tmp_path):
    source = """
        STARTED_AT = time.time()

        @relight.cached
        def load(split):
            return STARTED_AT

        def train():
            load("train"), load("val")
            fds = Path("/proc", os.environ["RELIGHT_TEST_WORKER_PID"], "fd").iterdir()
            note(held=sum("relight-cached" in os.path.realpath(fd) for fd in fds))
            if relight.context().attempt < 3:
                die()
    """
    with Project(tmp_path, "local", None) as project:
        plain_cluster.run(project.job(source), project.run_id)
        assert [note["held"] for note in project.notes("held")] == [2, 2, 2]


def test_under_plain_python_it_is_a_plain_call():
    calls = []
    load = relight.cached(lambda: calls.append(1) or len(calls))
    assert [load(), load()] == [1, 2]


def test_arrays_and_tensors_are_mapped_and_a_change_to_them_stays_in_its_process(results):
    def load():
        whole = torch.arange(2**18, dtype=torch.bfloat16).reshape(512, 512)
        return {"rows": list(whole), "turned": whole.T, "array": np.ones(2**18), "none": whole[:0]}

    first = results[0].get("load", {}, load)
    first["rows"][3][2], first["array"][0] = -1, -1
    assert first["turned"][2, 3] == -1  # the views still share their memory

    second = results[0].get("load", {}, lambda: pytest.fail("it ran again"))
    assert torch.equal(torch.stack(second["rows"]), torch.stack(load()["rows"]))
    assert second["array"].sum() == 2**18 and not second["array"].flags.owndata
    assert os.fstat(results[1][0]).st_size < 1.1 * (2 + 8) * 2**18


def test_the_generators_are_left_as_they_were(results):
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    drawn = []
    for _ in range(2):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        drawn.append((results[0].get("draws", {}, draws), draws()))
    assert drawn[0] == drawn[1] == (drawn[0][0],) * 2


def test_a_result_whose_worker_is_gone_is_made_again(results, tmp_path):
    assert results[0].get("load", {}, lambda: "first") == "first"
    with open(tmp_path / "another file", "w") as other:
        os.dup2(other.fileno(), results[1][0])
    assert results[0].get("load", {}, lambda: "second") == "second"


def test_what_cannot_be_kept_is_named(results, monkeypatch):
    with pytest.raises(NotKept, match="its result cannot be pickled"):
        results[0].get("load", {}, threading.Lock)
    with pytest.raises(NotKept, match="its input 'lock' cannot be pickled"):
        results[0].get("load", {"lock": threading.Lock()}, list)
    with pytest.raises(NotKept, match="has a tensor on meta"):
        results[0].get("load", {}, lambda: torch.empty(1, device="meta"))
    monkeypatch.setattr(cache, "limit_bytes", lambda: 10_000)
    with pytest.raises(NotKept, match="GB is the limit"):
        results[0].get("load", {}, lambda: bytes(10_000))


@pytest.fixture
def script(results):
    """Runs a script whose `cached` calls share one cache. Gives the script's variables."""
    install(session := Session())
    session.cached = results[0].get

    def run(source):
        variables = {"cached": relight.cached, "np": np, "__name__": __name__}
        exec(textwrap.dedent(source), variables)
        return variables

    yield run
    install(None)


LOADERS = """
    import functools, threading, types
    from functools import partial

    SPLITS = "train", "val"

    def load(split):
        return split

    def around(split):
        return lambda: load(split)

    def decorated(split):
        def wrapper():
            with lock:
                return load(split)

        lock = threading.Lock()
        return functools.wraps(lambda: None)(wrapper)

    def method(split):
        return types.MethodType(lambda self: self.split, types.SimpleNamespace(split=split))

    class Settings:
        split = None

    locked = types.SimpleNamespace(lock=threading.Lock())

    def read_split():
        return [split for _ in range(1)][0]
"""


@pytest.mark.parametrize(
    "calls",
    [
        'cached(lambda: load("train"))(), cached(lambda: load("val"))()',
        'cached(around("train"))(), cached(around("val"))()',
        'cached(lambda s="train": s)(), cached(lambda s="val": s)()',
        'cached(partial(load, "train"))(), cached(partial(load, "val"))()',
        'cached(partial(load, split="train"))(), cached(partial(load, split="val"))()',
        'cached(method("train"))(), cached(method("val"))()',
        'tuple(setattr(Settings, "split", s) or cached(lambda: Settings.split)() for s in SPLITS)',
        'tuple(setattr(locked, "split", s) or cached(lambda: locked.split)() for s in SPLITS)',
        'cached("train".lower)(), cached("val".lower)()',
        'cached(lambda f: f())(around("train")), cached(lambda f: f())(around("val"))',
        '(split := "train") and cached(read_split)(), (split := "val") and cached(read_split)()',
        'cached(lambda: read_split())() if (split := "train") else 0, '
        'cached(lambda: read_split())() if (split := "val") else 0',
    ],
)
def test_functions_that_share_a_name_each_get_their_own_result(script, results, calls):
    for _ in range(2):
        assert script(f"{LOADERS}\n    found = {calls}")["found"] == ("train", "val")
    assert len(results[1]) == 2


def test_a_variable_that_cannot_be_pickled_is_let_be_until_it_is_another_object(script):
    first = f"{LOADERS}\n    found = cached(decorated('train'))()"
    assert script(first)["found"] == "train"
    with pytest.raises(NotKept, match="its input 'lock' cannot be pickled"):
        script(first)


def test_arrays_in_a_scripts_variables_tell_its_calls_apart(script, results, tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(4))
    source = f"""
        mapped, found = np.load({str(tmp_path / "rows.npy")!r}, mmap_mode="r"), []
        for rows in (mapped[:2], mapped[2:], mapped[2:], mapped[:2] + 1, np.arange(8)[::4]):
            found.append(cached(lambda: rows.tolist())())
    """
    assert script(source)["found"] == [[0, 1], [2, 3], [2, 3], [1, 2], [0, 4]]
    assert len(results[1]) == 4


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"memory.max": 1000}, 1000),
        ("0::/job/step", {"job/memory.max": 1000, "job/step/memory.max": "max"}, 1000),
        ("4:memory:/docker/1\n3:cpu:/docker/1", {"memory/memory.limit_in_bytes": 1000}, 1000),
        ("0::/", {"memory.max": "max"}, psutil.virtual_memory().total),
    ],
)
def test_the_memory_limit_is_the_containers(tmp_path, membership, files, limit):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert limit_bytes(tmp_path) == limit
