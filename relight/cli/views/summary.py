"""Formats a stored run for the terminal, for `ls`, for `show` and for the end of `run`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from textwrap import indent

from rich.text import Text

from relight.cli.location import Location
from relight.cli.views import phrases
from relight.cli.views.terminal import columns, text
from relight.errors import Error, RelightError
from relight.run import restarts
from relight.run.attempt import Attempt, Resume
from relight.run.metrics import by_name
from relight.run.model import Commit, Promotion, Run, Status, now
from relight.storage.outputs import read as read_outputs
from relight.wording import count, duration, metrics, size

MAX_ATTEMPTS = 20
MAX_CHECKPOINTS = 20
MAX_TRIALS = 50
MAX_CONSEQUENCES = 3
MAX_OUTPUTS = 5
OUTPUTS_S = 5


def listing(runs: Sequence[Run]) -> list[Text]:
    titles = ("ID", "STATUS", "STEP", "ATTEMPTS", "GOODPUT", "STARTED", "LAST PROGRESS")
    rows: list[Sequence[Text | str]] = [[text(title, "bold") for title in titles]]
    ids, trials_of = {run.run_id for run in runs}, defaultdict(list)
    for run in runs:
        trials_of[run.sweep if run.sweep in ids else None].append(run)
    for run in trials_of[None]:
        rows.append(_listed(run, ""))
        pruned = {trial.run_id for trial in run.trials if trial.status == "PRUNED"}
        for trial in sorted(trials_of[run.run_id], key=lambda t: (len(t.run_id), t.run_id)):
            is_pruned = trial.run_id in pruned and trial.status == Status.ABORTED
            rows.append(_listed(trial, "  ", "PRUNED" if is_pruned else None))
    return columns(rows)


def ending(run: Run, location: Location) -> list[Text]:
    """Return the summary that is printed when a watched run has ended."""
    stored = outputs(run, location) + error(run) + next_steps(run, location)
    last = [Text(), verdict] if (verdict := resumes(run)) else []
    return overview(run) + attempts(run) + trials(run) + stored + last


def resumes(run: Run) -> Text | None:
    """Give the verdict on all of the run's resumes in one line, if it has had any."""
    # An earlier attempt that took no step has no part in the result.
    counted = [each for each in run.attempts if each.pace or each is run.attempts[-1]]
    if not (verdicts := {each.number: each.resume for each in counted if each.resume}):
        return None
    if not (others := [number for number, resume in verdicts.items() if not resume.exact]):
        steps = sum(resume.steps_compared for resume in verdicts.values())
        total = Resume(exact=True, steps_compared=steps)
        return text(f"{count(len(verdicts), 'resume')}: {total}.", "green")
    first = verdicts[others[0]]
    more = f" (and {count(len(others) - 1, 'later one')})" * (len(others) > 1)
    why = phrases.headline(first.problems[0])
    return text(f"The resume of attempt {others[0]}{more} is {first}: {why}", "yellow")


def overview(run: Run) -> list[Text]:
    title = Text.assemble(text(run.run_id, "bold"), "  ", _coloured(run.status))
    facts = [(text(label, "dim"), fact) for label, fact in _facts(run) if fact]
    return [title.append(run.at_step), *columns(facts, indent=2)]


def attempts(run: Run) -> list[Text]:
    shown = run.attempts[-MAX_ATTEMPTS:]
    lines = _earlier(len(run.attempts) - len(shown))
    rows = columns([_attempt_row(run, attempt) for attempt in shown], indent=2)
    for attempt, row in zip(shown, rows, strict=True):
        lines += [row, *(text(f"       {remark}") for remark in _remarks(run, attempt))]
    return section("Attempts", lines)


def trials(run: Run) -> list[Text]:
    if not (run.trials and (rule := run.rules.sweep)):
        return []
    names = list(dict.fromkeys(name for trial in run.trials for name in trial.params))
    titles = ("ID", "STATUS", "STEP", rule.metric, *names, "")
    rows: list[Sequence[Text | str]] = [[text(title, "bold") for title in titles]]
    for trial in (ranked := run.ranked_trials)[:MAX_TRIALS]:
        values = map(phrases.value, (trial.score, *map(trial.params.get, names)))
        why = phrases.headline(trial.error, 100) if trial.error else ""
        rows.append((trial.run_id, _coloured(trial.status), str(trial.step), *values, why))
    more = [text(f"  ({len(ranked) - MAX_TRIALS} more: see `relight show --json`)", "dim")]
    return section("Trials", columns(rows, indent=2) + more * (len(ranked) > MAX_TRIALS))


def checkpoints(run: Run) -> list[Text]:
    shown = run.checkpoints[-MAX_CHECKPOINTS:]
    rows = [(f"step {c.step}", _size(c), metrics(by_name(c.metrics), 3), c.url) for c in shown]
    lines = _earlier(len(run.checkpoints) - len(shown)) + columns(rows, indent=2)
    for aside in run.set_aside:
        why = f"damaged: {aside.problem}" if aside.reason == "damaged" else "the run was rewound"
        lines.append(text(f"  step {aside.commit.step} is set aside, as {why}", "yellow"))
    return section("Checkpoints", lines)


def outputs(run: Run, location: Location) -> list[Text]:
    """List the files that the trainers wrote in their nodes' copies of the working folder."""
    try:
        found = read_outputs(location.open().within(OUTPUTS_S).at(run.run_id))
    except RelightError as problem:
        return section("Outputs", [text(f"  {problem}", "yellow")])
    lines = []
    if files := found.distinct():
        total = size(sum(version.content.size_bytes for version in files.values()))
        names = ", ".join(list(files)[:MAX_OUTPUTS]) + ", ..." * (len(files) > MAX_OUTPUTS)
        fetch = location.command("fetch", run.run_id, "outputs", "--outputs")
        lines = [text(f"  {count(len(files), 'file')}, {total}: {names}"), text(f"  {fetch}")]
    missing = [text(f"  {problem}", "yellow") for problem in (*found.left, *run.unstored)]
    return section("Outputs", lines + missing)


def error(run: Run) -> list[Text]:
    if run.error is None:
        return []
    lines = [text(indent(str(run.error), "  "), "red")]
    if run.error.node:
        lines.append(text(f"  on node {run.error.node}", "dim"))
    if run.error.traceback:
        lines += [Text(), text(indent(run.error.traceback.rstrip(), "  "))]
    return section("Error", lines)


def next_steps(run: Run, location: Location) -> list[Text]:
    id = run.run_id
    commands: list[tuple[str, ...]]
    match run.status:
        case Status.PENDING:
            commands = [("logs", id, "--follow"), ("cancel", id)]
        case Status.FINISHED if run.best:
            commands = [("compare", id), ("fetch", run.best, "model")]
        case Status.RUNNING:
            commands = [("logs", id, "--follow"), ("stacks", id), ("cancel", id)]
        case Status.FINISHED:
            commands = [("show", id)] + [("fetch", id, "model")] * bool(run.checkpoints)
        case Status.ERRORED:
            commands = [("logs", id), ("resume", id)]
        case _:
            commands = [("resume", id)]
    if not restarts.may_start_again(run) and run.status == Status.ERRORED:
        # A resume would be refused, and the run's error already says what to add to the job.
        commands.remove(("resume", id))
    return section("Next", [text(f"  {location.command(*words)}") for words in commands])


def section(title: str, lines: Sequence[Text]) -> list[Text]:
    return [Text(), text(title, "bold"), *lines] if lines else []


def promoted(name: str, promotion: Promotion) -> str:
    if promotion.promoted:
        return f"step {promotion.step} is now {name}@{promotion.version}: {promotion.reason}"
    return f"step {promotion.step} was not promoted: {promotion.reason}"


def _listed(run: Run, indent: str, status: str | None = None) -> Sequence[Text | str]:
    step = "-" if not run.step and restarts.keeps_own_state(run) else str(run.step)
    facts = step, str(len(run.attempts)), phrases.share(run.goodput)
    if run.trials:
        facts = "-", count(len(run.trials), "trial"), "-"
    last = phrases.ago(run.last_progress_at) if run.last_progress_at else "-"
    started = phrases.moment(run.created_at)
    return indent + run.run_id, _coloured(status or run.status), *facts, started, last


def _facts(run: Run) -> Iterator[tuple[str, str | None]]:
    entry = str(run.job.get("entrypoint", ""))
    yield "trains", f"{run.entry_name} ({entry})" if run.entry_name else entry
    if isinstance(config := run.job.get("config"), dict):
        yield "config", metrics(config)
    if run.parent:
        yield "started from", f"step {run.parent.step} of {run.parent.source}"
    yield "trial of", run.sweep
    yield "best trial", run.best
    yield "code", phrases.code(run.code)
    yield "kept in", run.url
    if run.status == Status.PENDING:
        yield "waiting for", run.waiting_for
    if run.created_at:
        took_s = ((run.ended_at or run.created_at) - run.created_at).total_seconds()
        took = f", and took {duration(took_s)}" if run.ended_at else ""
        yield "started", phrases.moment(run.created_at) + took
    if run.status == Status.RUNNING and run.owner:
        yield "owner", f"process {run.owner.pid} on {run.owner.host}"
        last = run.last_progress_at
        counts_steps = not (run.trials or restarts.keeps_own_state(run))
        yield "last progress", phrases.ago(last) if last else "none yet" * counts_steps
        yield "waiting for", run.waiting_for
    if run.status != Status.FINISHED and run.step and not restarts.keeps_own_state(run):
        took = f", or {duration(run.unsaved_s)} of training" if run.unsaved_s else ""
        yield "unsaved", count(run.unsaved_steps, "step") + took if run.unsaved_steps else "nothing"
    yield "metrics", metrics(run.metrics)
    if run.goodput is not None:
        yield "goodput", phrases.share(run.goodput)
    if failure := run.evaluation.error:
        yield (
            "evaluation",
            f"{count(run.evaluation.in_a_row, 'failure')}: {phrases.headline(failure)}",
        )
    if run.slow_rank is not None:
        yield "slow rank", f"rank {run.slow_rank} is steadily slower than the others"
    if run.promotion:
        yield "promotion", promoted(run.name, run.promotion)


def _attempt_row(run: Run, attempt: Attempt) -> tuple[Text | str, ...]:
    took_s = ((attempt.ended_at or now()) - attempt.started_at).total_seconds()
    pace, start = attempt.pace, restarts.known_start(run, attempt)
    if start is None:
        steps = f"steps {pace.first_step}-{pace.last_step}" if pace else ""
    else:
        steps = f"steps {start + 1}-{pace.last_step}" if pace else "no steps"
    return (
        f"{attempt.number:>3}",
        phrases.moment(attempt.started_at),
        duration(took_s),
        count(attempt.workers, "worker"),
        steps,
        _coloured(attempt.outcome or "running"),
    )


def _remarks(run: Run, attempt: Attempt) -> Iterator[str]:
    earlier = [other for other in run.attempts if other.number < attempt.number]
    if earlier and earlier[-1].job_version != attempt.job_version:
        yield f"with job version {attempt.job_version}"
    before = next((other for other in reversed(earlier) if other.pace), None)
    was_cut_short = before and before.outcome not in ("finished", "cancelled")
    went_on = attempt.progressed or attempt.outcome != "failed"
    if was_cut_short and went_on and attempt.pace and before and before.pace:
        gap_s = (attempt.pace.first_at - before.pace.last_at).total_seconds()
        again = count(max(before.pace.last_step - attempt.from_step, 0), "step")
        cost = "" if restarts.known_start(run, attempt) is None else f", with {again} to redo"
        yield f"recovered in {duration(gap_s)} from step to step{cost}"
    if attempt.resume:
        yield f"resume: {attempt.resume}"
        yield from (f"  {phrases.headline(problem, 500)}" for problem in attempt.resume.problems)
    if attempt.error:
        yield phrases.headline(attempt.error)
        yield from _consequences(attempt.consequences)
    if attempt.note:
        yield attempt.note


def _consequences(errors: Sequence[Error]) -> Iterator[str]:
    for error in errors[:MAX_CONSEQUENCES]:
        if error.kind == "collective":  # torch's message has only a source path and a port.
            yield f"as a consequence, rank {error.rank}'s collective broke"
        else:
            yield f"also {phrases.headline(error, 120)}"
    if (more := len(errors) - MAX_CONSEQUENCES) > 0:
        yield f"and errors on {count(more, 'more rank')}"


def _size(commit: Commit) -> str:
    if commit.folder is None:
        return "external"
    return size(sum(file.size_bytes for file in commit.files))


def _earlier(hidden: int) -> list[Text]:
    return [text(f"  ({hidden} earlier: see `relight show --json`)", "dim")] if hidden else []


def _coloured(state: str) -> Text:
    return text(state, phrases.COLOURS.get(state, ""))
