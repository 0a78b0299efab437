"""Whatever storage holds, reading it gives a run or a clear error, and stays inside the run."""

import json
import os
import tempfile
from contextlib import suppress
from typing import Any

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from relight.schema.errors import RelightError
from relight.schema.records import AttemptEnded, AttemptStarted, Damaged
from relight.schema.run import Commit, File
from relight.storage import fold, paths, runs, sealed
from relight.storage.store import Store
from tests.storage.owners import finish, own, save

quick = settings(derandomize=True, database=None, deadline=None, max_examples=60)
PATHS = st.lists(st.sampled_from(["..", ".", "", "checkpoints", "a", "\0", "~"])).map("/".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | PATHS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def stored(tmp_path_factory) -> dict[str, bytes]:
    log = own(Store(tmp_path_factory.mktemp("fuzz")))
    log.append(AttemptStarted(number=1, workers=1, from_step=0))
    save(log, 1, loss=0.5)
    log.append(Damaged(commit=save(log, 2).index, problem=""))
    log.append(AttemptEnded(outcome="finished"))
    finish(log)
    return {path: log.store.read(path) for path in sorted(log.store.sizes())}


def places(value: Any) -> list[tuple[Any, Any]]:
    """Each container within the value, with each of its keys."""
    if not isinstance(value, dict | list):
        return []
    keys = list(value) if isinstance(value, dict) else range(len(value))
    return [place for key in keys for place in [(value, key), *places(value[key])]]


def use(files: dict[str, bytes]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        storage = Store(folder)
        for path, data in files.items():
            storage.write(f"run/{path}", data, durable=False)
        with suppress(RelightError):
            run = runs.read_run(storage, "run")
            json.loads(run.model_dump_json())
            for commit in run.checkpoints:
                assert not commit.folder or os.path.normpath(commit.url).startswith(run.url)
        assert len(runs.list_runs(storage)) <= 1
        with suppress(RelightError):
            runs.verify(storage, "run")
        assert storage.names() == ["run"]


@quick
@given(st.data())
def test_a_sealed_file_with_any_field_changed_opens_or_is_refused(stored, data):
    path = data.draw(st.sampled_from([path for path in stored if path.endswith(".json")]))
    document = json.loads(stored[path])
    del document["checksum"]
    found = places(document)
    container, key = found[data.draw(st.integers(0, len(found) - 1))]
    container[key] = data.draw(VALUES)
    rest = json.dumps(document).encode().removeprefix(b"{")
    files = {name: content for name, content in stored.items() if name != paths.SUMMARY}
    use({**files, path: sealed._head(rest) + rest})


@quick
@given(st.integers(min_value=0), st.binary(min_size=1, max_size=3))
@example(0, b"[" * 100_000)
def test_a_summary_with_any_bytes_changed_changes_nothing(stored, position, junk):
    summary = stored[paths.SUMMARY]
    position %= len(summary)
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder)
        spoiled = summary[:position] + junk + summary[position + len(junk) :]
        for path, content in {**stored, paths.SUMMARY: spoiled}.items():
            store.write(path, content, durable=False)
        assert fold.load(store) == fold.glance(store) == fold.replay(store)


@quick
@given(PATHS, PATHS)
@example("checkpoints/a", "a/a")
@example("checkpoints/../../other", "a")
@example("checkpoints/a", "../../../other")
def test_no_commit_points_outside_the_run_s_checkpoints(folder, name):
    try:
        Commit(step=1, attempt=1, folder=folder, files=[File(name=name, size_bytes=0, hash="")])
    except ValidationError:
        return
    whole = os.path.join("/run", folder, name)
    assert os.path.normpath(whole) == whole
    assert whole.startswith("/run/checkpoints/")
