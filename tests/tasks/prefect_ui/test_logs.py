from unittest.mock import Mock

from relight.run.events import Event, Line
from relight.run.model import Run
from relight.tasks.prefect_ui import logs


def test_many_workers_lines_share_few_records_and_none_is_held_back_for_ever(monkeypatch):
    monkeypatch.setattr(logs, "get_run_logger", lambda: logger)
    monkeypatch.setattr(logs, "time", clock := Mock())
    monkeypatch.setattr(logs, "emit_event", Mock())
    logger, clock.monotonic.return_value = Mock(), 0
    watcher = logs.PrefectLogs()

    for tick in range(1200):  # for a minute, 20 batches a second
        clock.monotonic.return_value = tick / 20
        watcher.lines([Line(1, tick % 10, 0, f"line {tick}")])
    assert logger.info.call_count <= logs.RECORDS_PER_MIN

    watcher.event(Event("run_ended", Run(run_id="run", name="run", job={})))
    shown = "\n".join(call.args[1] for call in logger.info.call_args_list[:-1])
    assert len(shown.splitlines()) == 1200
