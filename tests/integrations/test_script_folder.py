import relight
from relight.integrations.script import restored_folder
from relight.training.session import Context
from tests.training.ranks import attempt


def test_each_attempt_starts_with_the_saved_files_and_none_written_since(tmp_path):
    parent = tmp_path / "checkpoints"
    parent.mkdir()
    (parent / "mine").touch()

    def script():
        folder = restored_folder(parent)
        found = {file.name: file.read_text() for file in folder.iterdir()}
        (folder / "snapshot").write_text("whole")
        relight.save(folder, step=1)
        (folder / "snapshot").write_text("torn")
        (folder / "partial").touch()
        assert (restored_folder(parent) / "partial").exists()  # as a later rank would see it
        return found

    assert attempt(script, tmp_path)[0] == {}
    assert attempt(script, tmp_path, context=Context(attempt=2))[0] == {"snapshot": "whole"}
    assert [folder.name for folder in parent.glob("*/attempt-*")] == ["attempt-2"]
    assert (parent / "mine").exists()
