"""Which workers hold a rank's copies, also after a resize or when a node has no room."""

import pytest

from relight.runtime.controller import events as e
from relight.runtime.controller.checkpointing import holders
from relight.runtime.controller.checkpointing.copies import Copies
from relight.runtime.protocol import messages as m


@pytest.mark.parametrize(
    ("ranks", "spares", "copies", "room", "chosen"),
    [
        ("a0 a1", "a2", 1, {}, ["", ""]),
        ("a0 b0", "", 0, {}, ["", ""]),
        ("a0 a1 b0 b1", "", 1, {}, ["b0", "b1", "a0", "a1"]),
        ("a0 b0 c0", "", 5, {}, ["b0 c0", "c0 a0", "a0 b0"]),
        ("a0 b0 c0", "d0", 1, {}, ["d0", "d0", "a0"]),
        ("a0 a1 a2", "b0", 1, {}, ["b0", "b0", "b0"]),
        ("a0 b0 c0", "", 1, {"b0": 0, "c0": 1}, ["c0", "a0", "a0"]),
    ],
)
def test_holders_are_on_other_nodes_and_share_the_load(ranks, spares, copies, room, chosen):
    nodes = {worker: worker[0] for worker in f"{ranks} {spares}".split()}
    found = holders.choose(ranks.split(), nodes, copies, room)
    assert [" ".join(each) for each in found.values()] == chosen


def copies_among(workers):
    copies = Copies()
    for worker in workers:
        copies.hear(worker, m.Reachable(m.Peer(worker, (worker, 0), b"")))
    copies.begin_attempt(1, workers, wanted=1)
    return copies


def snapshot(copies, workers, step):
    """Take a snapshot whose copies all succeed. Return each source's holder."""
    copies.commands.clear()
    for worker in workers:
        original = m.Holder(worker, "", (worker, 0), f"{worker}{step}".encode(), {}, step % 2)
        copies.hear(worker, m.SnapshotHashed(step, (), original, frozenset()))
    orders = [(told.worker, told.message) for told in copies.commands]
    for holder, order in orders:
        copies.hear(holder, m.CopyTaken(order.source, order.original.stamp, 0, order.original, 0))
    assert copies.commands[-1] == e.Send(m.Secured(step))
    return {order.source: holder for holder, order in orders}


def dropped(copies, pending=()):
    copies.commands.clear()
    copies.drop_unneeded(pending)
    return [(told.worker, told.message.source) for told in copies.commands]


def test_copies_follow_a_resize_and_the_old_ones_stay_while_their_save_is_pending():
    copies = copies_among("abc")
    assert snapshot(copies, "abc", 1) == {"a": "b", "b": "c", "c": "a"}
    copies.lose("c")
    copies.begin_attempt(2, "ab", wanted=1)

    assert dropped(copies, pending=[b"c1"]) == []
    assert dropped(copies) == [("a", "c")]
    assert snapshot(copies, "ab", 2) == {"a": "b", "b": "a"}


def test_a_former_holder_keeps_its_copy_until_the_next_snapshot_is_secured():
    copies = copies_among("ab")
    snapshot(copies, "ab", 1)
    copies.hear("spare", m.Reachable(m.Peer("spare", ("spare", 0), b"")))
    copies.follow_workers()

    assert dropped(copies) == []
    assert snapshot(copies, "ab", 2) == {"a": "spare", "b": "spare"}
    assert dropped(copies) == [("a", "b"), ("b", "a")]


def test_a_node_with_no_room_says_so_once_and_another_takes_its_copy():
    copies = copies_among("abc")
    for _ in range(2):
        copies.hear("b", m.NoRoom("a", "1 MB is free"))
    copies.follow_workers()

    [warning] = (command.text for command in copies.commands if isinstance(command, e.Warn))
    assert "Node b has too little memory for its copies (1 MB is free)" in warning
    assert snapshot(copies, "abc", 1) == {"a": "c", "b": "c", "c": "a"}


def test_a_rank_that_died_just_before_it_got_a_new_holder_keeps_its_records():
    copies = copies_among("ab")
    copies.hear("spare", m.Reachable(m.Peer("spare", ("spare", 0), b"")))
    copies.follow_workers()
    copies.lose("a")
    copies.commands.clear()
    copies.answer_for(0)

    assert copies.commands == [e.Tell(holder, m.SendRecords(1, 0)) for holder in ("b", "spare")]
    copies.hear("b", m.CopiedRecords(1, 0, {7: b"record"}))
    copies.hear("spare", m.CopiedRecords(1, 0, {}))
    assert copies.answer_for(0).records == {7: b"record"} and not copies.is_awaiting_records
