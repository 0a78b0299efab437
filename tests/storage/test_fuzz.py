"""Whatever storage holds, using it gives a result or a clear error, and stays inside the run."""

import json
import os
import tempfile
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

import relight
from relight.errors import RelightError
from relight.run.attempt import Pace, Progress
from relight.run.model import Commit, File, now
from relight.run.records import AttemptEnded, AttemptStarted, Damaged
from relight.storage import checkpoints, paths
from relight.storage.runlog import checksummed, reader
from relight.storage.store import Store
from tests.storage.owners import finish, own, save

quick = settings(derandomize=True, database=None, deadline=None, max_examples=60)
PATHS = st.lists(st.sampled_from(["..", ".", "", "checkpoints", "a", "\0", "~"])).map("/".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | PATHS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)
EXTREMES = {
    str: ["neighbour", "checkpoints/../../neighbour", "/neighbour", None],
    int: [-1, 2**60, 10**400],
}
SUMMARY = f"run/{paths.SUMMARY}"
VERSION = f"{paths.MODELS}/net/versions/{paths.numbered(1)}"
CHECKSUMMED = [*(f"run/{paths.record(index)}" for index in range(7)), SUMMARY, VERSION]
MAX_PATHS = 1000
"""Several times what `use` touches in a sound run."""


@pytest.fixture(scope="module")
def stored(tmp_path_factory) -> dict[str, bytes]:
    storage = Store(tmp_path_factory.mktemp("fuzz"))
    log = own(storage)
    log.append(AttemptStarted(number=1, workers=1, from_step=0))
    save(log, 1, loss=0.5)
    log.append(Damaged(commit=save(log, 2).index, problem=""))
    pace = Pace(first_step=1, first_at=now(), last_step=2, last_at=now() + timedelta(seconds=1))
    log.append(AttemptEnded(outcome="finished", progress=Progress(pace=pace)))
    finish(log)
    relight.promote(storage, "run")
    files = {path: storage.read(path) for path in storage.sizes()}
    assert {path for path in files if path.endswith(".json")} == set(CHECKSUMMED)
    return files


def places(value: Any) -> list[tuple[Any, Any]]:
    """Each container within the value, with each of its keys."""
    if not isinstance(value, dict | list):
        return []
    keys = list(value) if isinstance(value, dict) else range(len(value))
    return [place for key in keys for place in [(value, key), *places(value[key])]]


def opened(data: bytes) -> dict[str, Any]:
    return {key: value for key, value in json.loads(data).items() if key != "checksum"}


def edited(stored: dict[str, bytes], path: str, place: int, value: Any) -> dict[str, bytes]:
    """The files with one field changed under a true checksum, and no summary to hide it."""
    document = opened(stored[path])
    container, key = places(document)[place]
    container[key] = value
    rest = json.dumps(document).encode().removeprefix(b"{")
    others = {name: data for name, data in stored.items() if name != SUMMARY}
    return {**others, path: checksummed._head(rest) + rest}


def resume(storage: Store) -> None:
    log = own(storage)
    checkpoints.delete_unneeded(log)
    for step in (3, 4):  # enough to retire the edited checkpoints
        save(log, step)
    finish(log)


def use(files: dict[str, bytes]) -> int:
    """Do all that a person can do to the run, and count the calls that are refused."""
    touched, refused, whole = [], 0, Store._full_path

    def watched(store: Store, path: str) -> str:
        touched.append(whole(store, path))
        if len(touched) > MAX_PATHS:
            pytest.fail(f"No end to the calls, the last of them for {touched[-1]}")
        return touched[-1]

    with tempfile.TemporaryDirectory() as folder, mock.patch("os.fsync"):
        storage, fetched = Store(f"{folder}/storage"), Path(folder, "fetched")
        for path, data in files.items():
            storage.write(path, data)
        calls = [
            lambda: json.loads(relight.read_run(storage, "run").model_dump_json()),
            lambda: relight.list_runs(storage),
            lambda: relight.verify(storage, "run"),
            lambda: relight.fetch(storage, "run", fetched / "newest"),
            lambda: relight.fetch(storage, "run", fetched / "aside", step=2),
            lambda: relight.fetch(storage, "net@1", fetched / "model"),
            lambda: relight.promote(storage, "run", step=2),
            lambda: resume(storage),
            lambda: relight.delete(storage, "run"),
            lambda: relight.promote(storage, "run", step=1),
        ]
        with mock.patch.object(Store, "_full_path", watched):
            for call in calls:
                try:
                    call()
                except RelightError:
                    refused += 1
        assert set(os.listdir(folder)) <= {"storage", "fetched"}
    # A run's name chooses its model, so an edited name may begin a new one.
    for path in (os.path.relpath(path, storage.url) for path in touched):
        assert path.partition("/")[0] in (".", "run", paths.MODELS), path
    return refused


def test_nothing_is_refused_before_an_edit(stored):
    assert use(stored) == 0


@pytest.mark.slow
@pytest.mark.parametrize("path", CHECKSUMMED)
def test_no_extreme_value_leads_out_of_the_run_or_into_endless_work(stored, path):
    refused = [
        use(edited(stored, path, place, value))
        for place, (container, key) in enumerate(places(opened(stored[path])))
        for value in EXTREMES.get(type(container[key]), [])
    ]
    assert any(refused)


@quick
@given(st.data())
def test_a_checksummed_file_with_any_field_changed_opens_or_is_refused(stored, data):
    path = data.draw(st.sampled_from(CHECKSUMMED))
    place = data.draw(st.integers(0, len(places(opened(stored[path]))) - 1))
    use(edited(stored, path, place, data.draw(VALUES)))


@quick
@given(st.integers(min_value=0), st.binary(min_size=1, max_size=3))
@example(0, b"[" * 100_000)
def test_a_summary_with_any_bytes_changed_changes_nothing(stored, position, junk):
    summary = stored[SUMMARY]
    position %= len(summary)
    with tempfile.TemporaryDirectory() as folder:
        storage = Store(folder)
        spoiled = summary[:position] + junk + summary[position + len(junk) :]
        for path, content in {**stored, SUMMARY: spoiled}.items():
            storage.write(path, content, durable=False)
        store = storage.at("run")
        assert reader.load(store) == reader.glance(store) == reader.replay(store)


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
