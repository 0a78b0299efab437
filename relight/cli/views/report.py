"""Builds the page of `relight report`. It embeds its data and Plotly, so it works offline."""

import html
import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from importlib.resources import files
from operator import itemgetter
from typing import Any

import jinja2
from plotly.colors import qualitative
from plotly.offline import get_plotlyjs

from relight import wording
from relight.cli.views import comparison, phrases
from relight.cli.views.terminal import harmless
from relight.run import restarts, timing
from relight.run.model import Run, now
from relight.storage.managing.comparison import Comparison
from relight.storage.metrics import Curve

MAX_CHARTS = 40
MAX_POINTS = 300_000
"""The limit on points in the whole page. Curves that exceed their share are thinned."""
GREEN, RED, AMBER, BLUE, GREY, PURPLE = (
    "#2e9e6b",
    "#d64545",
    "#e3a008",
    "#3b7dd8",
    "#b8bec7",
    "#8e6bbf",
)
OUTCOMES = {"finished": GREEN, "failed": RED, "lost": RED, "preempted": AMBER, "cancelled": GREY}
USES = {"training": GREEN, "set-up": BLUE, "saving": PURPLE, "repeated steps": RED, "waiting": GREY}

Figure = dict[str, Any]


def page(compared: Comparison) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string((files(__package__) / "report.html").read_text("utf-8"))
    names, runs = compared.names[:MAX_CHARTS], compared.runs
    room = max(MAX_POINTS // max(len(names) * len(runs), 1), 200)
    return template.render(
        title=", ".join(run.run_id for run in compared.sweeps or runs),
        compared=compared,
        table=comparison.table(compared),
        curves=[(name, _curves(compared, name, room)) for name in names],
        timeline=_timeline(runs),
        time_spent=_time_spent(runs),
        plotly=get_plotlyjs(),
        written=phrases.moment(now()),
        phrases=phrases,
        restarts=restarts,
        wording=wording,
    )


def _curves(compared: Comparison, name: str, room: int) -> Figure:
    traces = []
    for number, (run, curves) in enumerate(zip(compared.runs, compared.curves, strict=True)):
        if curve := _thinned(curves.get(name, []), room):
            traces.append(
                {
                    "name": _label(run.run_id),
                    "x": [step for step, _ in curve],
                    "y": [value if abs(value) < 1e300 else None for _, value in curve],
                    "mode": "lines" if len(curve) > 30 else "lines+markers",
                    "line": {"width": 1.5, "color": qualitative.D3[number % len(qualitative.D3)]},
                }
            )
    legend = {"orientation": "h", "y": -0.2}
    layout = {"xaxis": {"title": {"text": "step"}}, "legend": legend, "height": 340}
    return {"data": traces, "layout": layout | {"showlegend": len(compared.runs) <= 6}}


def _thinned(curve: Curve, room: int) -> Curve:
    """Reduce the curve to about `room` points, keeping each stretch's lowest and highest value."""
    if len(curve) <= room:
        return curve
    stride, value = math.ceil(2 * len(curve) / room), itemgetter(1)
    stretches = (curve[start : start + stride] for start in range(0, len(curve), stride))
    kept = dict(pick(stretch, key=value) for stretch in stretches for pick in (min, max))
    return sorted((kept | dict([curve[0], curve[-1]])).items())


def _timeline(runs: Sequence[Run]) -> Figure:
    bars: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for attempt in run.attempts:
            bar, end = bars[attempt.outcome or "running"], attempt.ended_at or _end(run)
            why = phrases.headline(attempt.error or attempt.note or "")
            start = restarts.known_start(run, attempt)
            origin = "" if start is None else f", from step {start}"
            lines = [f"attempt {attempt.number}{origin}", *textwrap.wrap(why)]
            bar["y"].append(_label(run.run_id))
            bar["base"].append(attempt.started_at.astimezone().replace(tzinfo=None).isoformat())
            bar["x"].append(max((end - attempt.started_at).total_seconds(), 0) * 1000)
            bar["hovertext"].append("<br>".join(map(_label, lines)))
    traces = [_bars(name, OUTCOMES.get(name, BLUE), **bar) for name, bar in bars.items()]
    return _by_run(runs, traces, barmode="overlay", xaxis={"type": "date"})


def _time_spent(runs: Sequence[Run]) -> Figure:
    spent = [timing.time_spent(run.attempts, run.created_at or now(), _end(run)) for run in runs]
    traces = []
    for use, colour in USES.items():
        shares = [each[use] / (sum(each.values()) or 1) for each in spent]
        words = [f"{use}: {wording.duration(each[use])}" for each in spent]
        ids = [_label(run.run_id) for run in runs]
        durations = [wording.duration(each[use]) for each in spent]
        traces.append(_bars(use, colour, y=ids, x=shares, hovertext=words, text=durations))
    return _by_run(runs, traces, barmode="stack", xaxis={"tickformat": ".0%"})


def _bars(name: str, colour: str, **values: list[Any]) -> dict[str, Any]:
    marker = {"color": colour, "line": {"color": "white", "width": 1}}
    style = {"type": "bar", "orientation": "h", "hoverinfo": "text", "textposition": "inside"}
    return {"name": name, "marker": marker, "textangle": 0, **style, **values}


def _by_run(runs: Sequence[Run], traces: list[dict[str, Any]], **layout: Any) -> Figure:
    rows = {
        "type": "category",
        "automargin": True,
        "autorange": "reversed",
        "categoryorder": "array",
    }
    rows["categoryarray"] = [_label(run.run_id) for run in runs]
    legend = {"orientation": "h", "y": 1, "yanchor": "bottom", "traceorder": "normal"}
    size = {"height": 90 + 32 * len(runs), "showlegend": True, "legend": legend}
    return {"data": traces, "layout": layout | size | {"yaxis": rows}}


def _end(run: Run) -> datetime:
    """Return the time up to which the run is charted.

    A run whose controller died has no recorded end, so the end of its last attempt is used.
    """
    last = run.attempts[-1].ended_at if run.attempts else run.created_at
    return now() if run.is_going_on else run.ended_at or last or now()


def _label(words: str) -> str:
    """Escape a label, because Plotly interprets some HTML tags in it, including links."""
    return html.escape(harmless(words), quote=False)
