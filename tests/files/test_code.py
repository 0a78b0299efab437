"""What the nodes of a cluster are sent, and what an error says of a file that they lack."""

from pathlib import Path

import pytest

from relight.schema.errors import Error
from relight.schema.job.model import Job
from relight.storage.code import extract
from relight.tasks.files import code
from relight.tasks.files.missing_files import explained


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "project", {"src/train.py": "pass"})
    return tmp_path / "project"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def job_in(folder, **fields):
    fields = {"entrypoint": "src/train.py", "working_dir": ".", "cluster": "auto", **fields}
    return Job(**fields).anchored(folder)


def on_a_node(folder, meanwhile=lambda: None):
    shipped = code.read_code(job_in(folder)).bundle
    meanwhile()
    extract(shipped.archive, shipped.links, node := folder.with_name("node"))
    return node


@pytest.mark.parametrize("ignored", ["", "out/"])
def test_a_link_to_a_folder_that_the_node_has_stays_a_link(folder, tmp_path, ignored):
    write(tmp_path, {"shared/old.pt": "old", "project/.gitignore": ignored})
    (folder / "out").symlink_to("../shared")
    (folder / "again").symlink_to("src")
    node = on_a_node(folder)

    assert (node / "out").resolve() == tmp_path / "shared"
    assert (node / "again").resolve() == node / "src"


def test_a_node_that_lacks_a_links_folder_gets_a_copy(folder, tmp_path):
    write(tmp_path, {"library/layers.py": "here"})
    (folder / "library").symlink_to(tmp_path / "library")
    node = on_a_node(folder, lambda: (tmp_path / "library").rename(tmp_path / "gone"))

    assert not (node / "library").is_symlink()
    assert (node / "library/layers.py").read_text() == "here"


def test_a_link_to_a_large_folder_is_sent_alone(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(code, "MAX_CODE_BYTES", 1000)
    write(tmp_path, {"shared/images": "x" * 2000})
    (folder / "data").symlink_to(tmp_path / "shared")

    assert (on_a_node(folder) / "data").is_symlink()


def test_empty_folders_are_there_to_write_into(folder):
    write(folder, {".gitignore": "logs/\ndata/", "data/large": ""})
    for name in ("out", "logs"):
        (folder / name).mkdir()

    assert {p.name for p in on_a_node(folder).iterdir()} == {".gitignore", "src", "out", "logs"}


def test_the_hash_follows_the_sources_alone(folder):
    def hash():
        return code.read_code(job_in(folder, cluster="local")).hash

    first = hash()
    write(folder, {"losses.csv": "1", ".gitignore": "wandb/", "wandb/copy.py": ""})
    assert hash() == first
    write(folder, {"src/model.py": "GAIN = 2"})
    assert hash() != first


def test_folders_of_data_do_not_hide_the_sources(folder, monkeypatch):
    monkeypatch.setattr(code, "MAX_ENTRIES", 200)
    write(folder, {f"data/{n}/{m}.png": "" for n in range(15) for m in range(15)})
    write(folder, {"src/models/deep/layers/norm.py": "", "src/models/deep/__init__.py": ""})

    assert "src/models/deep/layers/norm.py" in code.read_code(job_in(folder)).bundle.sources


def message_for(exception, job):
    return explained(Error.of(exception), job, code.read_code(job).kept_back).message


@pytest.mark.parametrize(
    "exception",
    [
        FileNotFoundError(2, "No such file or directory", "data/my words.txt"),
        FileNotFoundError("data/words.txt not found."),
        FileNotFoundError(2, "", "/tmp/relight-slots-1-2/working_dir/src/../data/words.txt"),
        OSError("Can't load tokenizer for './data'"),
        RuntimeError("Parent directory data/ does not exist."),
        ModuleNotFoundError("No module named 'data'"),
    ],
)
def test_an_error_names_the_rule_that_kept_a_file_back(folder, exception):
    ignored = "# data\n\n*.log\n!keep.log\ndata/\n"
    write(folder, {".gitignore": ignored, "data/words.txt": "", "data/my words.txt": ""})
    message = message_for(exception, job_in(folder))

    assert f"{folder}/.gitignore has the rule `data/`" in message
    assert "add the line `!data` to .relightignore" in message
    write(folder, {".relightignore": "!data"})
    assert (on_a_node(folder) / "data/words.txt").exists()


def test_an_error_says_where_a_file_is_and_what_to_set(folder):
    write(folder, {"data/words.txt": ""})
    job = job_in(folder, working_dir=None, cluster="local")
    message = message_for(FileNotFoundError(2, "No such file", "data/words.txt"), job)

    assert f"It is at {folder}/data/words.txt" in message
    assert f"Set working_dir to {folder}" in message


@pytest.mark.parametrize("name", ["absent.txt", "data/absent/x", str(Path.home() / "absent")])
def test_a_file_that_is_nowhere_gets_no_hint(folder, name):
    write(folder, {".gitignore": "data/", "data/words.txt": ""})
    error = FileNotFoundError(2, "No such file", name)
    assert message_for(error, job_in(folder)) == str(error)
