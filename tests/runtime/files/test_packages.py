"""A job's `pip` lines work on any node as they would in the working folder."""

import zipfile
from io import BytesIO

import pytest

from relight.errors import JobError
from relight.job.model import Job
from relight.runtime.cluster.packages import ON_THE_NODE, runtime_env
from relight.runtime.trainer import sources
from tests.runtime.files.test_code import write

SENT = f"{ON_THE_NODE}/relight-project"


@pytest.fixture
def env(tmp_path):
    files = ("setup.py", "lib/setup.py", "wheels/a-1.whl", "b-1.tar.gz", "secret.txt", ".env")
    write(tmp_path, dict.fromkeys(files, "") | {".gitignore": "wheels/\nsecret.txt"})

    def env(pip, cluster="auto"):
        return runtime_env(Job(entrypoint="a.py", pip=pip, cluster=cluster).anchored(tmp_path))

    return env


def test_a_path_may_hold_a_variable_and_a_package_may_have_options(env, monkeypatch):
    monkeypatch.setenv("WHEEL", "a-1.whl")
    lines = env(["./wheels/${WHEEL}", "torch==2.1 -f wheels/x"])["pip"]
    assert lines[:2] == [f"{SENT}/wheels/a-1.whl", "torch==2.1 -f wheels/x"]


def sent(env):
    with zipfile.ZipFile(BytesIO(env["working_dir"])) as files:
        return {name: files.read(name).decode() for name in files.namelist()}


@pytest.mark.parametrize(
    ("line", "on_a_node", "file"),
    [
        ("-e .", f"-e '{SENT}'", "setup.py"),
        ("--editable=./lib[a,b]", f"-e '{SENT}/lib[a,b]'", "lib/setup.py"),
        ("-e lib", f"-e '{SENT}/lib'", "lib/setup.py"),
        ("-e file:.#egg=mine", f"-e '{SENT}'", "setup.py"),
        (".[dev] ; os_name == 'posix'", f"{SENT}[dev] ; os_name == 'posix'", "setup.py"),
        ("mine[dev] @ file:lib/", f"{SENT}/lib[dev]", "lib/setup.py"),
        ("b-1.tar.gz --hash=sha256:0", f"{SENT}/b-1.tar.gz --hash=sha256:0", "b-1.tar.gz"),
        ("wheels/a-1.whl", f"{SENT}/wheels/a-1.whl", "wheels/a-1.whl"),
        ("--find-links wheels", f"-f '{SENT}/wheels'", "wheels/a-1.whl"),
    ],
)
def test_what_a_line_names_by_a_relative_path_is_sent(env, line, on_a_node, file):
    found = env([line])
    assert found["pip"][0] == on_a_node
    assert f"relight-project/{file}" in sent(found)
    assert sent(found).keys().isdisjoint(["relight-project/secret.txt", "relight-project/.env"])


def test_other_lines_stay_as_they_are(env):
    lines = [
        *("lib", "a[b]>=1.0; os_name != 'a/b'", "a @ https://x.test/a.whl", "--no-index"),
        *("git+https://x.test/a.git#egg=a", "-e git+ssh://git@x.test/a.git#egg=a", "/on/nodes.whl"),
        *("-f https://x.test/", "-c https://x.test/c.txt", "${WHEELS}/a.whl", "-f missing"),
    ]
    assert env(lines).keys() == {"pip", "config"} and env(lines)["pip"] == lines


def test_constraints_are_sent_and_a_change_to_them_makes_a_new_environment(env, tmp_path):
    write(tmp_path / "req", {"all.txt": "-c a.txt\n-e .", "a.txt": "x<2\n-c b.txt", "b.txt": "y<2"})
    found = env("req/all.txt", cluster="local")

    assert found["pip"][:2] == [f"-e {tmp_path}", f"-c {ON_THE_NODE}/relight-constraints.txt"]
    assert sent(found) == {"relight-constraints.txt": "x<2\ny<2"}
    assert env("req/all.txt", cluster="local") == found
    write(tmp_path, {"req/b.txt": "y<3"})
    assert env("req/all.txt", cluster="local")["pip"] != found["pip"]


def test_a_constraint_with_a_password_is_refused(env, tmp_path):
    write(tmp_path, {"c.txt": "a @ https://me:opensesame@x.test/a.whl"})
    with pytest.raises(JobError, match="holds a secret") as refusal:
        env(["a", "-c c.txt"])
    assert "opensesame" not in str(refusal.value)
    write(tmp_path, {"c.txt": "a @ https://me:${PASSWORD}@x.test/a.whl"})
    assert "${PASSWORD}" in sent(env(["a", "-c c.txt"]))["relight-constraints.txt"]


@pytest.mark.parametrize("line", ["-e ./missing", "-c missing", "missing.whl"])
def test_a_path_that_is_not_there_is_refused(env, line):
    with pytest.raises(JobError, match=r"^pip: .*missing"):
        env([line])


def test_a_project_is_imported_from_the_copy_unless_pip_built_files(tmp_path, monkeypatch):
    write(tmp_path, {"copy/src/a.py": "", "relight-project/src/a.py": ""})
    monkeypatch.chdir(tmp_path / "copy")
    installed = str(tmp_path / "relight-project/src")
    assert sources._in_working_copy(installed) == str(tmp_path / "copy/src")
    write(tmp_path, {"relight-project/src/fast.so": ""})
    assert sources._in_working_copy(installed) == installed


BACKEND = """
import os, zipfile

def build_editable(folder, *_):
    name, info = "mine-1-py3-none-any.whl", "mine-1.dist-info"
    with zipfile.ZipFile(f"{folder}/{name}", "w") as wheel:
        wheel.writestr("mine.pth", os.path.abspath("src"))
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\\nName: mine\\nVersion: 1\\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
        wheel.writestr(f"{info}/RECORD", "")
    return name
"""


@pytest.mark.slow
def test_a_node_installs_the_project_within_its_constraints(project, light_node):
    for version in (1, 2):
        with zipfile.ZipFile(project.folder / f"pinned-{version}-py3-none-any.whl", "w") as wheel:
            info, about = f"pinned-{version}.dist-info", f"Name: pinned\nVersion: {version}\n"
            wheel.writestr("pinned.py", f"VERSION = {version}")
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\n{about}")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/RECORD", "")
    build = "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']"
    files = {"pyproject.toml": build, "backend.py": BACKEND, "src/mine.py": "", "c.txt": "pinned<2"}
    write(project.folder, files | {"requirements.txt": "--no-index\n-f .\n-e .\n-c c.txt\npinned"})
    source = """
        import mine, pinned

        def train():
            note(version=pinned.VERSION, file=os.path.relpath(mine.__file__))
    """
    run = project.run(project.job(source, pip="requirements.txt", resources=light_node))

    assert run.status == "FINISHED", run.error
    assert [(n["version"], n["file"]) for n in project.notes("file")] == [(1, "src/mine.py")]
