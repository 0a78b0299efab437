import math
import re
import threading

from relight.run.events import Line, Point
from relight.storage.journal import BACKLOG_BYTES, Journal, read_lines, read_points
from relight.storage.threads import spawn
from tests.waiting import until


def lines(count: int, width: int = 0) -> list[Line]:
    return [Line(1, n % 2, 0.5, f"{n}".ljust(width)) for n in range(count)]


def test_lines_and_points_come_back_in_order_across_terms(storage):
    odd = Line(2, 1, 1.5, "é\r\n\u2028\0")
    for term, line in ((9, lines(1)[0]), (10, odd)):
        journal = Journal(storage, term)
        journal.add_lines([line])
        journal.add_points([Point(line.attempt, 0, 1.0, term, {"loss": math.inf})])
        journal.close()
    assert list(read_lines(storage)) == [*lines(1), odd]
    assert list(read_lines(storage, rank=1)) == list(read_lines(storage, attempt=2)) == [odd]
    points = [(point.step, point.metrics) for point in read_points(storage)]
    assert points == [(9, {"loss": math.inf}), (10, {"loss": math.inf})]


def test_a_follower_gets_each_line_once_as_segments_grow_and_roll(disk):
    journal, done, seen = Journal(disk, 0), threading.Event(), []
    written = lines(600, width=1000)
    following = spawn(lambda: seen.extend(read_lines(disk, follow=lambda: not done.is_set())))
    for start, end in ((0, 2), (2, 4)):
        journal.add_lines(written[start:end])
        until(lambda end=end: len(seen) == end)
    assert len(disk.sizes()) == 1
    journal.add_lines(written[4:500])
    until(lambda: len(seen) == 500)
    journal.add_lines(written[500:])
    journal.close()
    done.set()
    following.result()
    assert seen == written
    assert len(disk.sizes()) > 1


def test_a_sample_of_points_is_even_and_ends_with_the_last(disk):
    for term in range(9):
        journal = Journal(disk, term)
        journal.add_points([Point(1, 0, 0, term, {})])
        journal.close()
    samples = {n: [point.step for point in read_points(disk, max_segments=n)] for n in (1, 3, 99)}
    assert samples == {1: [8], 3: [0, 4, 8], 99: list(range(9))}


def test_a_long_outage_drops_the_oldest_and_says_how_many(s3, proxy):
    journal, written = Journal(s3, 0), lines(2 * BACKLOG_BYTES // 10_000, width=10_000)
    with proxy.inject("403") as fault:
        journal.add_lines(written)
        until(lambda: fault.fired)
    journal.close()
    *kept, note = read_lines(s3)
    dropped = int(re.search(r"(\d+) lines of output were dropped", note.text)[1])
    assert len(kept) + dropped == len(written)
    assert kept[-1] == written[-1]


def test_closing_with_storage_down_warns_and_returns(s3, proxy, caplog):
    journal, fault = Journal(s3, 0), proxy.inject("403")
    journal.add_lines(lines(1))
    journal.close()
    assert fault.fired
    assert "were not stored" in caplog.text


def test_a_torn_segment_loses_its_torn_line_only(disk):
    journal = Journal(disk, 0)
    journal.add_lines(lines(3))
    journal.close()
    [path] = disk.sizes()
    disk.write(path, disk.read(path)[:-5])
    assert list(read_lines(disk)) == lines(2)
