import os
import zipfile
from io import BytesIO

import pytest

from relight import Job
from relight.runtime.files import provenance
from relight.runtime.files.code import MAX_TRACKED_BYTES, read_code
from relight.storage import code
from relight.storage.store import Store
from tests.runtime.files.test_code import git, track, write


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
        "other.yaml": "entrypoint: train.py\nenv: {HF_TOKEN: hf_of_another_job}",
        "deploy_key": "-----BEGIN OPENSSH PRIVATE KEY-----\nb3Bl",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    track(folder, *files.keys() - {"run.log"}, "conf")
    found = recorded(folder, cluster=cluster, secrets=["TOKEN"], storage_options={"secret": "test"})
    assert names(found) == {"train.py", "conf/a.yaml", ".gitignore"}


@pytest.mark.parametrize("cluster", ["local", "auto"])
def test_nothing_that_git_ignores_is_stored(folder, tmp_path, monkeypatch, cluster):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    ignored = {"above.py", "excluded.py", "global.py", "sent.py", "inner/own.py", "c*.py"}
    write(folder, dict.fromkeys([*ignored, "inner/kept.py"], ""))
    write(folder, {".gitignore": "sent.py", ".relightignore": "!sent.py", "conf/forced.py": ""})
    track(tmp_path, "project/conf")
    git(folder / "inner", "init", "-q")
    rules = {".gitignore": "above.py\nforced.py\nc?.py", ".git/info/exclude": "excluded.py"}
    write(tmp_path, rules | {"config/git/ignore": "global.py"})
    write(folder, {"inner/.git/info/exclude": "own.py"})
    found = recorded(folder, cluster=cluster)

    stored = {name for name in names(found) if name.endswith(".py")}
    assert stored == {"train.py", "conf/forced.py", "inner/kept.py"}
    assert (set(found.ignored), found.problem) == (ignored, None)


@pytest.mark.parametrize("target", ["private/patients.csv", ".env"])
def test_a_tracked_link_does_not_bring_in_an_ignored_or_secret_file(folder, target):
    write(folder, {".gitignore": "private/", target: "not for storage"})
    (folder / "train.csv").symlink_to(target)
    track(folder, "train.csv", "conf")
    assert names(recorded(folder)) == {"train.py", "conf/a.yaml"}


def test_more_links_than_an_archive_can_list_are_named_and_leave_it_readable(folder, monkeypatch):
    monkeypatch.setattr(provenance, "MAX_COMMENT_BYTES", 10)
    (folder / "linked").symlink_to("conf")
    found = recorded(folder)
    assert "too many to store" in found.problem and not found.info.is_whole
    assert names(found) == {"train.py"}


def test_a_folder_that_is_ignored_whole_is_no_part_of_its_repository(folder):
    git(folder.parent, "init", "-q")
    write(folder.parent, {".gitignore": "project/"})
    assert names(recorded(folder)) == {"train.py"}

    write(folder.parent, {".gitignore": "train.py"})
    assert names(found := recorded(folder)) == set()
    assert "git add --force" in found.problem


def test_no_code_is_stored_if_git_cannot_say_what_it_ignores(folder, monkeypatch):
    track(folder, ".")
    monkeypatch.setenv("PATH", "")
    found = recorded(folder)
    assert (found.info.archive, list(found.contents)) == (None, [found.info.packages])
    assert "Make `git status` work" in found.problem


def test_a_local_run_stores_its_python_files_and_what_git_tracks(folder):
    write(folder, {"patients.csv": "", "kaggle.json": "", "new.py": "", "notes.md": ""})
    assert names(recorded(folder)) == {"train.py", "new.py"}
    write(folder, {".relightignore": "*.md"})
    track(folder, "conf", "notes.md")
    assert names(recorded(folder)) == {"train.py", "new.py", "conf/a.yaml"}


def test_the_archive_is_named_by_its_content_alone(folder):
    track(folder, ".")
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
    (folder / "model.pt").write_bytes(bytes(MAX_TRACKED_BYTES + 1))
    (folder / "run.sh").touch(0o755)
    track(folder, ".")
    found, store = recorded(folder), Store(tmp_path / "store")
    assert (names(found), found.info.is_whole) == ({"train.py", "conf/a.yaml", "run.sh"}, False)

    code.store(store, found.contents)
    code.unpack(store, found.info, tmp_path / "copy")
    assert (tmp_path / "copy/data").readlink() == tmp_path / "data"
    assert os.access(tmp_path / "copy/run.sh", os.X_OK)
    assert code.packages(store, found.info)["pytest"] == pytest.__version__


def test_git_is_dirty_only_for_the_users_own_changes(folder):
    assert recorded(folder).info.git_commit is None
    for command in ("init -q", "add .", "commit -qm first"):
        git(folder, *command.split())
    for name in ("runs", "__pycache__"):
        (folder / name).mkdir()
        (folder / name / "file").touch()
    info = recorded(folder).info
    assert (info.git_commit, info.git_dirty) == (git(folder, "rev-parse", "HEAD"), False)
    (folder / "new.py").touch()
    assert recorded(folder).info.git_dirty
