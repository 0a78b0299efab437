"""Each row once an epoch, with plain tables in place of Ray's blocks."""

import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from relight.runtime.datasets import DatasetError, record
from relight.runtime.datasets.epoch import Block, Shuffle
from relight.runtime.datasets.keys import KeySet
from relight.runtime.datasets.reader import Reader
from relight.runtime.datasets.splitter import Splitter
from relight.training.session import Checkpoint


class Attempt:
    """A splitter with its ranks' readers. `blocks` gives one pass, as lists of ids."""

    def __init__(self, blocks, ranks, checkpoint=None):
        def read():
            for ids in blocks():
                table = pa.table({"id": ids})
                yield Block(table, table["id"])

        self.splitter = Splitter("train", "id", ranks, read)
        self.heartbeats = []
        epoch = record.read_progress(checkpoint, "train").epoch if checkpoint else 0
        self.splitter.resume(record.read_consumed(checkpoint, "train") if checkpoint else {})
        self.readers = [
            Reader("train", rank, epoch, self._fetch, lambda: self.heartbeats.append(1))
            for rank in range(ranks)
        ]

    def _fetch(self, request):
        share = self.splitter.next_share(request)
        if not share.pieces:
            return share, None
        table = pa.concat_tables(block.take(numbers) for block, numbers in share.pieces)
        return share, table if share.order is None else table.take(share.order)

    def loops(self, size, **options):
        return [reader.batches(ids_in, size, **options) for reader in self.readers]

    def save(self, folder, sharded=True):
        if not sharded:
            return stored(folder, self.splitter.record_for_all(self.readers[0].position))
        *early, last = (
            self.splitter.record_part(folder, rank, reader.position)
            for rank, reader in enumerate(self.readers)
        )
        assert not any(early)
        return stored(folder, last)


def ids_in(tables):
    return [value for table in tables for value in table["id"].to_pylist()]


def stored(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return Checkpoint(1, {}, "", tuple(files), lambda names: folder)


def tens(rows):
    return lambda: [list(range(at, min(at + 10, rows))) for at in range(0, rows, 10)]


def rest(attempt):
    return sorted(value for loop in attempt.loops(4) for batch in loop for value in batch)


@pytest.mark.parametrize("seed", range(60))
def test_each_row_is_trained_on_once_an_epoch_across_kills_and_resizes(tmp_path, seed):
    draw = random.Random(seed)
    name = draw.choice([int, lambda n: -n << 40, "row-{}".format, lambda n: b"%d" % n])
    ids, epochs = [name(n) for n in range(draw.choice([1, 7, 64, 101]))], 3

    def blocks():
        order = draw_order.sample(ids, len(ids))
        while order:
            yield order[: (size := draw_order.randint(1, 20))]
            order = order[size:]

    def train(attempt, trained, life):
        """Returns the last save, with what had been trained on by then, and if it finished."""
        saved, sharded, size = None, draw.random() < 0.5, draw.choice([None, 1, 2, 5])
        shuffle = draw.choice([None, Shuffle(8, None), Shuffle(3, 1)]) if size else None
        for epoch in range(attempt.readers[0].position.epoch, epochs):
            loops = attempt.loops(size, shuffle=shuffle, prefetch=draw.randint(0, 3))
            for batches in zip(*loops, strict=True):  # strict, since all take as many steps
                assert max(map(len, batches)) <= max(size or len(ids), 2)
                trained = trained + Counter((epoch, value) for ids in batches for value in ids)
                if draw.random() < 0.3:
                    saved = attempt.save(next(folders), sharded), trained
                if (life := life - 1) == 0:
                    return saved, False
            if draw.random() < 0.5:
                saved = attempt.save(next(folders), sharded), trained
        return (None, trained), True

    draw_order, folders = random.Random(seed), (tmp_path / str(n) for n in range(10**6))
    checkpoint, trained, finished, attempts = None, Counter(), False, 0
    while not finished:
        attempt, attempts = Attempt(blocks, draw.randint(1, 4), checkpoint), attempts + 1
        saved, finished = train(attempt, trained, life=2 * attempts)
        checkpoint, trained = saved or (checkpoint, trained)

    assert attempts > 1
    assert trained == Counter((epoch, value) for epoch in range(epochs) for value in ids)


@pytest.mark.parametrize(
    ("rows", "size", "drop_last", "expected"),
    [
        (11, 4, False, [[4, 2], [4, 1]]),
        (17, 4, False, [[4, 2, 3], [4, 2, 2]]),
        (5, 1, False, [[1, 2], [1, 1]]),
        (1, 4, False, [[1], [0]]),
        (15, 4, True, [[4], [4]]),
    ],
)
def test_rows_that_do_not_divide_evenly_add_no_step(rows, size, drop_last, expected):
    loops = Attempt(tens(rows), 2).loops(size, drop_last=drop_last)
    assert [[len(batch) for batch in loop] for loop in loops] == expected


def test_a_save_at_the_last_batch_resumes_in_that_epoch_and_one_after_it_in_the_next(tmp_path):
    first = Attempt(tens(8), 2)
    loops = first.loops(4)
    assert [next(loop) for loop in loops] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    inside = first.save(tmp_path / "inside")
    assert [list(loop) for loop in loops] == [[], []]
    after = first.save(tmp_path / "after")

    second = Attempt(tens(8), 3, inside)
    assert second.readers[0].position.epoch == 0
    assert (rest(second), rest(second)) == ([], list(range(8)))
    assert after.files == ("_datasets/name=train/progress.json",)
    assert record.read_progress(after, "train") == record.Progress("id", 1)


def test_ranks_that_save_in_different_epochs_lose_and_repeat_nothing(tmp_path):
    first = Attempt(tens(40), 2)
    fast, slow = first.loops(5)
    done = [*next(slow), *(value for batch in fast for value in batch)]
    assert first.splitter.record_part(1, 1, first.readers[1].position) == {}
    list(slow)  # after its part of the save, so that these rows do not count
    ahead, _ = map(next, first.loops(5))
    checkpoint = stored(tmp_path, first.splitter.record_part(1, 0, first.readers[0].position))

    second = Attempt(tens(40), 3, checkpoint)
    assert sorted(done + rest(second)) == sorted(ahead + rest(second)) == list(range(40))


def test_a_save_before_the_first_read_keeps_the_restored_place(tmp_path):
    first = Attempt(tens(100), 1)
    done = next(first.loops(60)[0])
    checkpoint = Attempt(tens(100), 2, first.save(tmp_path / "1")).save(tmp_path / "2")

    third = Attempt(tens(100), 1, checkpoint)
    assert done + rest(third) == list(range(100))
    assert len(third.heartbeats) >= 6


def test_a_loop_that_is_left_early_is_continued_by_the_next_whatever_was_prefetched(caplog):
    [reader] = Attempt(tens(50), 1).readers
    left = reader.batches(ids_in, 7, prefetch=3)
    seen = next(left)
    seen.append(next(reader.rows(lambda table: ids_in([table]))))
    seen += [value for batch in reader.batches(ids_in, 4) for value in batch]

    assert (seen, reader.position) == (list(range(50)), (1, 0))
    assert "was taken before the loop that trains" in caplog.text
    with pytest.raises(DatasetError, match="one loop at a time"):
        next(left)


@pytest.mark.parametrize("killed_after", [2, 3, 4, 6])
def test_loops_that_take_an_epochs_batches_without_running_out_lose_no_epoch(
    tmp_path, caplog, killed_after
):
    def train(attempt, done, last):
        for epoch in range(3):
            steps = range(len(done), min(3 * (epoch + 1), last))
            done += [batch for _, batch in zip(steps, attempt.loops(4)[0], strict=False)]
        return done

    done = train(first := Attempt(tens(12), 1), [], killed_after)
    done = train(Attempt(tens(12), 1, first.save(tmp_path)), done, 9)

    assert done == train(Attempt(tens(12), 1), [], 9)
    assert ([batch[0] for batch in done], caplog.text) == ([0, 4, 8] * 3, "")


def test_single_rows_are_counted_and_an_uneven_split_of_them_is_announced(tmp_path, caplog):
    first = Attempt(tens(25), 2)
    loops = [reader.rows(lambda table: ids_in([table])) for reader in first.readers]
    done = [next(loop) for loop in loops for _ in range(3)]
    second = Attempt(tens(25), 2, first.save(tmp_path, sharded=False))
    done += [row for reader in second.readers for row in reader.rows(lambda t: ids_in([t]))]

    assert sorted(done) == list(range(25))
    assert caplog.text.count("iter_rows gives some ranks one more") == 1


def test_a_shuffle_buffer_mixes_blocks_by_its_seed():
    def order(seed):
        [loop] = Attempt(tens(200), 1).loops(10, shuffle=Shuffle(50, seed))
        return list(loop)

    assert order(1) == order(1) != order(2)
    assert len({value // 10 for value in order(1)[0]}) > 2


@pytest.mark.parametrize(
    ("blocks", "problem"),
    [
        ([[1, 2, 1]], "holds 1 more than once"),
        ([["a"], ["b"], ["c"], ["d", "b"]], "holds 'b' more than once"),
        ([[1, None]], "holds a null"),
        ([[0.5]], "holds values of type double"),
    ],
)
def test_a_bad_id_is_named_to_every_rank(blocks, problem):
    for loop in Attempt(lambda: blocks, 2).loops(4):
        with pytest.raises(DatasetError, match=f"id_column 'id' of dataset 'train' {problem}"):
            list(loop)


def test_an_id_that_repeats_one_from_before_the_resume_is_not_skipped_in_silence(tmp_path):
    def blocks():
        return [*tens(100)(), [0]]

    first = Attempt(blocks, 1)
    next(first.loops(4)[0])
    with pytest.raises(DatasetError, match="holds 0 more than once"):
        rest(Attempt(blocks, 1, first.save(tmp_path)))


@pytest.mark.parametrize("shift", [0, 1000])
def test_ids_that_change_from_one_reading_to_the_next_are_announced(tmp_path, caplog, shift):
    first = Attempt(tens(30), 1)
    next(first.loops(4)[0])
    second = Attempt(lambda: [list(range(shift, shift + 30))], 2, first.save(tmp_path))

    assert len(rest(second)) == (30 if shift else 26)
    assert ("4 ids that the checkpoint holds as consumed" in caplog.text) == bool(shift)


def test_rank_0_does_not_save_for_ranks_with_another_batch_size(tmp_path):
    attempt = Attempt(tens(100), 2)
    for reader, size in zip(attempt.readers, (2, 3), strict=True):
        next(reader.batches(ids_in, size))
    with pytest.raises(DatasetError, match="different batch sizes"):
        attempt.save(tmp_path, sharded=False)


def test_the_record_of_shuffled_whole_numbers_takes_under_a_byte_a_row_in_few_files():
    keys = KeySet()
    for part in np.split(np.random.default_rng(0).permutation(200_000)[:100_000], 500):
        keys = keys.plus(part)
    files = keys.to_parquet()

    assert len(files) < 10 and sum(map(len, files)) < 100_000
    assert KeySet.from_parquet(files).holds(np.arange(200_000)).sum() == 100_000
