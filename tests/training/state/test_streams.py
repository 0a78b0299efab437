"""torchdata's StatefulDataLoader and Hugging Face's IterableDataset, handed to State."""

import json
from functools import partial

import pytest
import torch

import relight
from relight.training.state.checks.differences import differences
from tests.training.ranks import attempt, saved_steps

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

FILES, ROWS, BATCH = 4, 4, 2
STEPS = FILES * ROWS // BATCH
"""Of an epoch."""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    import pyarrow.json
    import pyarrow.parquet

    folder = tmp_path_factory.mktemp("rows")
    for number in range(FILES):
        lines = (json.dumps({"id": number * ROWS + row}) for row in range(ROWS))
        (text := folder / f"{number}.json").write_text("\n".join(lines))
        table = pyarrow.json.read_json(text)
        pyarrow.parquet.write_table(table, text.with_suffix(".parquet"), row_group_size=3)
    return folder


def stream(files, kind):
    import datasets

    names = sorted(map(str, files.glob(f"*.{kind}")))
    read = getattr(datasets.IterableDataset, f"from_{kind}")
    return read(names, cache_dir=str(files / "cache"))


def source_of(files, kind, options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    if kind == "list":
        rows = [{"id": row} for row in range(FILES * ROWS)]
        return StatefulDataLoader(rows, BATCH, shuffle=True, **options), None
    dataset = stream(files, kind.removeprefix("shuffled "))
    if kind.startswith("shuffled"):
        dataset = dataset.shuffle(seed=0, buffer_size=5)
    if options is None:
        return (batched := dataset.batch(BATCH)), batched
    return StatefulDataLoader(dataset, BATCH, **options), dataset


def endless(source):
    while True:
        yield from source


def train(make_source, shape, seen):
    torch.manual_seed(0)
    source, dataset = make_source()
    state = relight.State(source=source)

    def note(step, batch):
        seen[step] = [*map(int, batch["id"]), torch.rand(()).item()]

    if shape == "own loop":
        while state.step < 3 * STEPS:
            for batch in source:
                note(state.step + 1, batch)
                state.advance()
        return
    batches = endless(source) if shape == "one loop" else None
    if shape == "batches":
        for _ in state.epochs(3):
            for step, batch in state.batches(source):
                note(step, batch)
        return
    for epoch in [2] if shape == "one loop" else state.epochs(3):
        if shape == "set_epoch":
            dataset.set_epoch(epoch)
        steps = state.steps((epoch + 1) * STEPS)
        for step, batch in zip(steps, source if batches is None else batches, strict=False):
            note(step, batch)


@pytest.mark.parametrize(
    ("kind", "options", "shape"),
    [
        ("list", {}, "one loop"),
        ("list", {}, "own loop"),
        ("list", {}, "epochs"),
        ("list", {"num_workers": 2}, "one loop"),
        ("list", {"num_workers": 2, "persistent_workers": True}, "epochs"),
        ("list", {}, "batches"),
        ("parquet", None, "batches"),
        ("shuffled json", None, "batches"),
        ("shuffled json", {}, "batches"),
        ("parquet", None, "one loop"),
        ("parquet", None, "epochs"),
        ("json", None, "own loop"),
        ("json", None, "set_epoch"),
        ("json", {}, "epochs"),
        ("parquet", {"num_workers": 2}, "set_epoch"),
        ("json", {"num_workers": 2, "persistent_workers": True}, "one loop"),
    ],
    ids=str,
)
def test_a_stream_goes_on_in_mid_epoch_and_at_its_edges(
    tmp_path, files, caplog, kind, options, shape
):
    function = partial(train, partial(source_of, files, kind, options), shape)
    unbroken, resumed = {}, {}
    attempt(partial(function, unbroken), tmp_path / "unbroken", every=1)
    for stop_at in (1, 2, 5, 7, STEPS, STEPS + 1, 2 * STEPS + 2):
        attempt(partial(function, resumed), tmp_path / "broken", stop_at=stop_at)
        assert max(resumed) == stop_at
    attempt(partial(function, resumed), tmp_path / "broken", every=1)
    assert resumed == unbroken
    assert len(unbroken) == 3 * STEPS
    for step in saved_steps(tmp_path / "broken"):
        folders = [tmp_path / run / str(step) for run in ("unbroken", "broken")]
        assert not list(differences({"source.pt"}, *folders, set())), step
    assert [each for each in caplog.messages if "State also keeps" not in each] == []


def test_one_iterator_may_serve_every_epoch(tmp_path, files):
    def train(seen):
        torch.manual_seed(0)
        loader, _ = source_of(files, "list", {})
        state, batches = relight.State(loader=loader), iter(loader)
        for epoch in state.epochs(3):
            for _ in state.steps(2 << epoch):
                seen.append(next(batches)["id"].tolist())

    unbroken, resumed = [], []
    attempt(partial(train, unbroken), tmp_path / "unbroken")
    for stop_at in (4, 5, 6, None):
        attempt(partial(train, resumed), tmp_path / "broken", stop_at=stop_at)
    assert resumed == unbroken


def test_a_shuffle_buffer_and_another_length_are_named(tmp_path, files, caplog):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def train(length):
        rows = stream(files, "json").shuffle(seed=0, buffer_size=5).map(dict)
        list(relight.State(rows=rows, loader=StatefulDataLoader(range(length))).steps(1))

    attempt(partial(train, 5), tmp_path)
    assert "rows has a shuffle buffer" in caplog.text
    attempt(partial(train, 6), tmp_path)
    assert "loader has 6 batches, and had 5" in caplog.text


def test_a_pass_that_begins_only_in_the_loop_is_named_after_an_epochs_last_step(
    tmp_path, files, caplog
):
    def train():
        state = relight.State(loader=(loader := source_of(files, "list", {})[0]))
        for total in (2, 4):
            list(zip(state.steps(total), endless(loader), strict=False))

    attempt(train, tmp_path, stop_at=2)
    attempt(train, tmp_path)
    assert "read it with state.batches(loader)" in caplog.text
