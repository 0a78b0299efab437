import os
import subprocess
import zipfile
from io import BytesIO

import pytest

from relight import Job
from relight.storage import code
from relight.storage.store import Store
from relight.tasks.files import provenance
from relight.tasks.files.code import MAX_OTHER_BYTES, read_code


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "project"
    (folder / "conf").mkdir(parents=True)
    (folder / "train.py").write_text("test = 1")
    (folder / "conf/a.yaml").write_text("a: 1")
    return folder


def recorded(folder, **fields):
    job = Job(entrypoint="train.py:train", **fields).anchored(folder)
    return provenance.of(job, read_code(job))


def names(found):
    members = zipfile.ZipFile(BytesIO(found.contents[found.info.archive])).namelist()
    return {name for name in members if not name.endswith("/")}


@pytest.mark.parametrize("cluster", ["local", "auto"])
def test_secrets_and_ignored_files_are_never_stored(folder, monkeypatch, cluster):
    monkeypatch.setenv("TOKEN", "hf_0123456789")
    files = {
        ".gitignore": "*.log",
        "run.log": "",
        ".env": "A=b",
        "conf/prod.env": "A=b",
        "notes.txt": "the token is hf_0123456789",
        "job.yaml": "storage_options: {secret: test}",
        "deploy_key": "-----BEGIN OPENSSH PRIVATE KEY-----\nb3Bl",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    found = recorded(folder, cluster=cluster, secrets=["TOKEN"], storage_options={"secret": "test"})
    assert names(found) == {"train.py", "conf/a.yaml", ".gitignore"}


@pytest.mark.parametrize("cluster", ["local", "auto"])
def test_nor_is_what_the_repository_around_the_folder_ignores(folder, cluster):
    (folder.parent / ".git").mkdir()
    (folder.parent / ".gitignore").write_text("*.yaml")
    assert names(recorded(folder, cluster=cluster)) == {"train.py"}
    (folder / ".relightignore").write_text("!a.yaml")
    assert "conf/a.yaml" in names(recorded(folder, cluster=cluster))
    (folder.parent / ".gitignore").write_text("project/")
    assert "train.py" in names(recorded(folder, cluster=cluster))


def test_the_archive_is_named_by_its_content_alone(folder):
    before = recorded(folder).info
    os.utime(folder / "train.py", (0, 10**9))
    assert recorded(folder).info == before
    (folder / "conf/a.yaml").write_text("a: 2")
    after = recorded(folder).info
    assert after.archive != before.archive and after.hash == before.hash


def test_a_local_run_stores_links_as_links_and_no_large_files(folder, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows.csv").touch()
    (folder / "data").symlink_to(tmp_path / "data")
    (folder / "model.pt").write_bytes(bytes(MAX_OTHER_BYTES + 1))
    (folder / "run.sh").touch(0o755)
    found, store = recorded(folder), Store(tmp_path / "store")
    assert (names(found), found.info.is_whole) == ({"train.py", "conf/a.yaml", "run.sh"}, False)

    code.store(store, found.contents)
    code.unpack(store, found.info, tmp_path / "copy")
    assert (tmp_path / "copy/data").readlink() == tmp_path / "data"
    assert os.access(tmp_path / "copy/run.sh", os.X_OK)
    assert code.packages(store, found.info)["pytest"] == pytest.__version__


def test_git_is_dirty_only_for_the_users_own_changes(folder):
    def git(*words):
        who = "-c", "user.name=t", "-c", "user.email=t@t.test"
        return subprocess.check_output(["git", *who, *words], cwd=folder, text=True).strip()

    assert recorded(folder).info.git_commit is None
    for command in ("init -q", "add .", "commit -qm first"):
        git(*command.split())
    for name in ("runs", "__pycache__"):
        (folder / name).mkdir()
        (folder / name / "file").touch()
    info = recorded(folder).info
    assert (info.git_commit, info.git_dirty) == (git("rev-parse", "HEAD"), False)
    (folder / "new.py").touch()
    assert recorded(folder).info.git_dirty
