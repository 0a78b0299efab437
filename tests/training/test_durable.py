import inspect
import tempfile
from pathlib import Path

import pytest

import relight
from tests.training.ranks import attempt, saved_steps


class Counter:
    def setup(self, config):
        self.count, self.until = 0, config.get("until")

    def step(self):
        self.count += 1
        return {"count": self.count, "done": self.count == self.until, "self": self}

    def save_checkpoint(self, folder):
        return {"count": self.count}

    def load_checkpoint(self, checkpoint):
        self.count = checkpoint["count"]


class FileCounter(Counter):
    def save_checkpoint(self, folder):
        Path(folder, "count").write_text(str(self.count))
        return folder

    def load_checkpoint(self, folder):
        self.count = int(Path(folder, "count").read_text())


def counts(entry, folder, config, **options):
    _, session = attempt(lambda: entry(config), folder, **options)
    return [(step, metrics["count"]) for step, metrics in session.reports]


@pytest.mark.parametrize("cls", [Counter, FileCounter, f"{__name__}:Counter"])
def test_a_class_goes_on_from_its_checkpoint_and_stays_done(tmp_path, cls):
    entry = relight.durable(cls)
    assert counts(entry, tmp_path, {"until": 4}, stop_at=2) == [(1, 1), (2, 2)]
    assert counts(entry, tmp_path, {"until": 4}) == [(3, 3), (4, 4)]
    assert counts(entry, tmp_path, {"until": 4}) == []
    assert saved_steps(tmp_path) == [2, 4]


def test_stop_bounds_a_class_that_is_never_done(tmp_path):
    entry = relight.durable(Counter, stop={"training_iteration": 2})
    assert counts(entry, tmp_path, {}) == [(1, 1), (2, 2)]


def test_the_temporary_folder_is_gone_before_a_save_that_never_returns(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    left = []
    monkeypatch.setattr(
        "tests.training.ranks.FolderSession.save", lambda *_: left.append(list(tmp_path.iterdir()))
    )
    counts(relight.durable(FileCounter), tmp_path, {"until": 1})
    assert left == [[]]


def test_the_entry_point_is_named_for_the_class_and_takes_the_config():
    entry = relight.durable(Counter)
    assert entry.__name__ == "DurableCounter"
    assert list(inspect.signature(entry).parameters) == ["config"]


def test_wrapping_twice_is_a_clear_error():
    entry = relight.durable(Counter)
    for cls in (entry, type("Child", (entry,), {})):
        with pytest.raises(TypeError, match=f"{cls.__name__} is already durable"):
            relight.durable(cls)


def test_what_is_not_a_trainable_is_refused():
    with pytest.raises(TypeError, match="has no setup, step, save_checkpoint, load_checkpoint"):
        relight.durable(dict)
    with pytest.raises(TypeError, match="needs a class"):
        relight.durable(print)
