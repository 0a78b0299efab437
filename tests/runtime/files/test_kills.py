"""Real trainers in a node's copy are killed, and the next attempt looks at its files and code."""

import json
import textwrap

import pytest

import relight
from relight.job.model import Job
from tests import plain_cluster
from tests.runtime.files.test_code import write

PRELUDE = """
import json, os, pathlib, signal, sys, time
attempt, shared = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1, pathlib.Path(sys.argv[1])

def note(value):
    (shared / f"{attempt}.json").write_text(json.dumps(value))

def note_files():
    files = (path for path in pathlib.Path().iterdir() if path.suffix != ".py")
    note({path.name: path.read_text() for path in files})

def until_stored(name):
    manifests = lambda: shared.glob("runs/run/outputs/*/manifest.json")
    while not any(name in manifest.read_text() for manifest in manifests()):
        time.sleep(0.02)

def begin(name, text, mode="w"):
    file = open(name, mode)
    file.write(text)
    file.flush()
    return file

def die():
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("RELIGHT_SCRATCH_DIR", str(tmp_path / "scratch"))

    def run(source, **fields):
        """What each attempt has noted."""
        write(tmp_path / "project", {"train.py": PRELUDE + textwrap.dedent(source)})
        fields = {"cluster": "auto", "backend": "none", "storage": "../runs", **fields}
        job = Job(entrypoint="train.py", args=[str(tmp_path)], **fields)
        *failed, last = plain_cluster.run(job.anchored(tmp_path / "project"), "run").attempts
        assert failed and {attempt.outcome for attempt in failed} == {"failed"}
        assert last.outcome == "finished", last.error
        return {int(f.stem): json.loads(f.read_text()) for f in tmp_path.glob("*.json")}

    return run


@pytest.mark.slow
def test_the_next_attempt_gets_the_last_whole_save(run, tmp_path):
    write(tmp_path / "project", {"shipped.pt": "as shipped"})
    source = r"""
        note_files()
        if attempt == 1:
            for name in ("old.pt", "model.pt", "lines", "optimizer.pt"):
                begin(name, "first").close()
            until_stored("optimizer.pt")
            os.remove("old.pt")
            begin("lines", " and more", "a").close()
            begin("model.pt", "second").close()
            halves = begin("optimizer.pt", "longer, but ha"), begin("shipped.pt", "ha")
            die()
        if attempt == 2:
            begin("model.pt", "3rd").close()
            log = begin("lines", " and yet more", "a")
            die()
        if attempt == 3:
            half = begin("step-2.pt", "PK\0")
            die()
        left_open = begin("model.pt", "4")
    """
    seen = run(source)

    whole = dict.fromkeys(("old.pt", "model.pt", "optimizer.pt"), "first")
    assert seen[2] == whole | {"lines": "first and more", "shipped.pt": "as shipped"}
    assert seen[3] == seen[2] | {"model.pt": "3rd", "lines": "first and more and yet more"}
    assert seen[4] == seen[3] | {".step-2.pt.unfinished": "PK\0"}
    fetched = relight.fetch(tmp_path / "runs", "run", tmp_path / "fetched", outputs=True)
    assert [(fetched / name).read_text() for name in ("model.pt", "optimizer.pt")] == ["4", "first"]


@pytest.mark.slow
@pytest.mark.parametrize("cluster", ["auto", "local"])
def test_a_package_in_editable_mode_is_imported_as_it_was(run, tmp_path, cluster):
    """An install adds the folder to `sys.path`, or adds a finder that knows the package's place."""
    project = tmp_path / "project"
    write(project, {f"{name}/__init__.py": "VALUE = 1" for name in ("src/listed", "lib/found")})
    finder = f"""
        import importlib.util, sys

        class Finder:
            def find_spec(name, path=None, target=None):
                if name == "found":
                    file = "{project}/lib/found/__init__.py"
                    return importlib.util.spec_from_file_location(name, file)

        sys.meta_path.append(Finder)
        sys.path.append("{project}/src")
    """
    write(tmp_path, {"site/sitecustomize.py": textwrap.dedent(finder)})
    source = """
        import found, listed
        note([listed.VALUE, found.VALUE])
        if attempt == 1:
            for file in (shared / "project").glob("*/*/__init__.py"):
                file.write_text("VALUE = 100")
            die()
    """
    seen = run(source, cluster=cluster, env={"PYTHONPATH": str(tmp_path / "site")})

    assert (project / "src/listed/__init__.py").read_text() == "VALUE = 100"
    assert seen == {1: [1, 1], 2: [1, 1]}
