"""Summarizes a live run for a status line: its pace, and a sparkline for each metric."""

from statistics import fmean

from relight.run.data import Metrics
from relight.run.metrics import by_name, score
from relight.run.model import Run, Status
from relight.wording import duration

BARS = "▁▂▃▄▅▆▇█"
MAX_CURVES = 20
MAX_POINTS = 64


def pace(run: Run, total_steps: int | None, step: int | None = None) -> str:
    """Return a text like "step 400/1000, 12.3 steps/s, 49 s left", at the newest attempt's rate."""
    step = run.step if step is None else step
    words = f"step {step}" + (f"/{total_steps}" if total_steps else "")
    latest = run.attempts[-1].pace if run.attempts else None
    if not latest or latest.last_step == latest.first_step or latest.last_at <= latest.first_at:
        return words
    took_s = (latest.last_at - latest.first_at).total_seconds()
    step_s = took_s / (latest.last_step - latest.first_step)
    words += f", {1 / step_s:,.1f} steps/s" if step_s <= 1 else f", {duration(step_s)} a step"
    if total_steps and step < total_steps and run.status == Status.RUNNING:
        words += f", {duration((total_steps - step) * step_s)} left"
    return words


class Trends:
    """A sparkline for each metric, in bounded memory. One thread may add while another draws."""

    def __init__(self) -> None:
        self._series: dict[str, _Series] = {}

    def add(self, metrics: Metrics) -> None:
        for name in (named := by_name(metrics)):
            if (value := score(named, name)) is not None and abs(value) < 1e300:
                if name not in self._series and len(self._series) < MAX_CURVES:
                    self._series[name] = _Series()
                if series := self._series.get(name):
                    series.add(value)

    def sparkline(self, name: str, width: int) -> str:
        values = list(self._series[name].means) if name in self._series else []
        if len(values) < 2:
            return ""
        count, width = len(values), min(width, len(values))
        means = [fmean(values[i * count // width : (i + 1) * count // width]) for i in range(width)]
        low, span = min(means), max(means) - min(means) or 1
        return "".join(BARS[round((mean - low) / span * (len(BARS) - 1))] for mean in means)


class _Series:
    """A metric's history, as the means of equal buckets. At `MAX_POINTS`, pairs of them merge."""

    def __init__(self) -> None:
        self.means: list[float] = []
        self._length, self._count, self._sum = 1, 0, 0.0

    def add(self, value: float) -> None:
        self._count, self._sum = self._count + 1, self._sum + value / self._length
        if self._count == self._length:
            self.means.append(self._sum)
            self._count, self._sum = 0, 0.0
        if len(self.means) == MAX_POINTS:
            pairs = zip(self.means[::2], self.means[1::2], strict=True)
            self.means, self._length = list(map(fmean, pairs)), self._length * 2
