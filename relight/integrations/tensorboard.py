"""A callback that writes a run's metrics for TensorBoard."""

from pathlib import Path

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from relight.integrations.curves import scalars
from relight.run.events import Event
from relight.run.model import Run

FLUSH_S = 2


class TensorBoard:
    """Writes to `log_dir/<run id>`, or by default into the run's own folder if that is local."""

    def __init__(self, log_dir: str | Path | None = None) -> None:
        self._log_dir = log_dir
        self._writers: dict[str, EventFileWriter] = {}

    def __call__(self, event: Event) -> None:
        if event.run_id not in self._writers:
            folder = str(self._folder(event.run))
            self._writers[event.run_id] = EventFileWriter(folder, flush_secs=FLUSH_S)
        writer = self._writers[event.run_id]
        at = event.at.timestamp()
        if event.kind == "attempt_started":
            # TensorBoard drops its points from this step on, so repeated steps replace lost ones.
            restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
            step = (event.step or 0) + 1
            writer.add_event(event_pb2.Event(wall_time=at, step=step, session_log=restart))
        elif numbers := scalars(event):
            values = [{"tag": tag, "simple_value": value} for tag, value in numbers.items()]
            summary = summary_pb2.Summary(value=values)
            writer.add_event(event_pb2.Event(wall_time=at, step=event.step, summary=summary))
        elif event.kind == "checkpoint":
            writer.flush()  # no later controller will report these steps again
        elif event.kind == "run_ended":
            self._writers.pop(event.run_id).close()

    def _folder(self, run: Run) -> Path:
        url = run.url.removeprefix("file://")
        if self._log_dir is None and "://" not in url:
            return Path(url, "tensorboard")
        return Path(self._log_dir or "tensorboard", run.run_id)


callback = TensorBoard()
