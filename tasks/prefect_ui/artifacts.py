"""Renders a run's summary as Markdown, which `flow_run_page` shows as an artifact in Prefect."""

import re
from collections.abc import Iterable, Sequence

from relight.run import restarts
from relight.run.attempt import Attempt
from relight.run.data import Metrics
from relight.run.model import Run
from relight.run.trend import Trends, pace

MAX_ROWS = 20
CURVE_CHARS = 32
MAX_CELL_CHARS = 300


def key(run: Run) -> str:
    """Return the run's artifact key. Prefect allows only lower-case letters, digits and dashes."""
    return re.sub(r"[^a-z0-9]+", "-", run.run_id.lower()).strip("-") or "run"


def summary(run: Run, total_steps: int | None, trends: Trends) -> str:
    facts = [f"**{run.status}**", *([pace(run, total_steps)] if run.at_step else [])]
    if run.goodput is not None:
        facts.append(f"goodput {run.goodput:.0%}")
    if run.waiting_for:
        facts.append(f"waiting for {_text(run.waiting_for)}")
    if run.slow_rank is not None:
        facts.append(f"rank {run.slow_rank} is slower than the others")
    parts = [f"# {_text(run.run_id)}", " · ".join(facts)]
    if run.error:
        parts.append(f"**Error:** {_text(run.error)}")
    if offer := run.promotion:
        verdict = f"Promoted as version {offer.version}" if offer.promoted else "Not promoted"
        parts.append(f"**{verdict}:** {_text(offer.reason)}")
    curves = [[k, _number(v), trends.sparkline(k, CURVE_CHARS)] for k, v in run.metrics.items()]
    parts += _table("Latest metrics", ["Metric", "Value", "Curve"], curves)
    parts += _table(
        "Attempts",
        ["#", "Workers", "Steps", "Outcome", "Why", "Resume"],
        [_row(run, attempt) for attempt in run.attempts],
    )
    problems = [[a.number, each] for a in run.attempts if a.resume for each in a.resume.problems]
    parts += _table("Problems of resumes", ["Attempt", "Problem"], problems)
    parts += _table(
        f"Best of {len(run.trials)} trials",
        ["Run", "Status", "Step", "Score", "Parameters"],
        [
            [
                t.run_id,
                t.status,
                t.step,
                "" if t.score is None else _number(t.score),
                _metrics(t.params),
            ]
            for t in run.ranked_trials[:MAX_ROWS]
        ],
    )
    parts += _table(
        "Checkpoints",
        ["Step", "Metrics", "Folder"],
        [[c.step, _metrics(c.metrics), c.folder or c.url] for c in run.checkpoints],
    )
    return "\n\n".join([*parts, f"Kept in {_text(run.url)}"])


def _row(run: Run, attempt: Attempt) -> list[object]:
    why = "; ".join(str(each) for each in (attempt.error, attempt.note) if each)
    steps = restarts.steps_of(run, attempt)
    return [
        attempt.number,
        attempt.workers,
        steps,
        attempt.outcome or "running",
        why,
        attempt.resume or "",
    ]


def _table(title: str, header: Sequence[str], rows: Sequence[Iterable[object]]) -> list[str]:
    if not rows:
        return []
    lines = [header, ["---"] * len(header), *([*map(_text, row)] for row in rows[-MAX_ROWS:])]
    note = f" (the last {MAX_ROWS} of {len(rows)})" if len(rows) > MAX_ROWS else ""
    return [f"## {title}{note}", "\n".join(f"| {' | '.join(line)} |" for line in lines)]


def _metrics(metrics: Metrics) -> str:
    return ", ".join(f"{name} {_number(value)}" for name, value in metrics.items())


def _number(value: object) -> object:
    return f"{value:.5g}" if isinstance(value, float) else value


def _text(value: object) -> str:
    """Shorten and escape a value, so that none of it is rendered as Markdown, HTML or a link."""
    text = " ".join(str(value).split())[:MAX_CELL_CHARS]
    return re.sub(r"[\\`*_\[\]<>|&~!#@]|:(?=//)|(?<=www)\.", r"\\\g<0>", text)
