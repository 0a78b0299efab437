"""Decides when a run's checkpoints are scored, and what follows a failure. It does no I/O.

`EvaluationMachine` takes events and returns commands, as the attempt's machine does. The shell in
`cluster/evaluator.py` carries the commands out, with Ray and the run's log.

    Idle ─▶ Placing ─▶ Scoring ─▶ Stopping ─▶ StoringOutputs ─┬─▶ Idle
                                                              └─▶ Blaming ─▶ Failed ─▶ BackingOff

The machine ends when training is over and the last checkpoint is scored, when the run is stopped,
or when the failure policy gives up. What is left to score follows from the log alone, so the
machine of a resumed run needs nothing from the one before it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from relight import bounds
from relight.errors import Error, StartFailed
from relight.job.sections import Failure
from relight.run.data import Metrics
from relight.run.model import Commit, Run
from relight.run.records import Evaluated
from relight.runtime.controller import events as e
from relight.runtime.controller.checkpointing.restore_point import source_of
from relight.runtime.controller.policies import FailurePolicy, GiveUp, Retry
from relight.runtime.protocol import messages as m


class Subject(NamedTuple):
    """What is scored: one of the run's checkpoints, or the promoted model."""

    source: m.Source
    commit: Commit | None
    """None for the promoted model."""
    config: dict[str, Any] | None = None
    """The config that the function gets in place of the job's."""

    @property
    def commit_index(self) -> int | None:
        return self.commit.index if self.commit else None

    def __str__(self) -> str:
        return f"step {self.source.step}" if self.commit else "the promoted model"


class Tick(NamedTuple):
    """An event with the facts of the moment. One follows each batch of news and each new state."""

    run: Run
    training: Literal["not begun", "under way", "over"]
    training_lacks_room: bool
    is_stopped: bool
    """Whether the run is cancelled, or is ending without waiting for its scores."""
    is_connected: bool
    has_notice: bool
    """Whether the node of the evaluation's worker is about to go away."""


class Launched(NamedTuple):
    """The event that answers `ScoreNext`, unless nothing was left to score."""

    subject: Subject
    number: int
    """The call's number, which the worker repeats in each `Status`."""


class ScoreNext:
    """Pin the next subject so that retention keeps it, and start the job's function on it."""


class EndCall:
    """Unpin the subject, and free the worker for the next call."""


class ReleaseWorker:
    """Give the worker's resources back to the cluster."""


class ShowScores(NamedTuple):
    commit: Commit
    scores: Metrics


Event = Tick | Launched | e.Placed | e.Unplaced | StartFailed | m.News
Command = e.Command | ScoreNext | EndCall | ReleaseWorker | ShowScores | Evaluated | m.Output
"""An `Evaluated` is appended to the run's log, and an `Output` is shown to the user."""


class EvaluationMachine:
    """Hands each event to the current state, and holds what all the states share."""

    def __init__(
        self,
        budgets: Failure,
        policy: FailurePolicy,
        baseline: Subject | None,
        jitter: Callable[[], float],
    ) -> None:
        """`baseline` is the promoted model, if the run has to score that too."""
        self.budgets, self.policy, self.baseline, self.jitter = budgets, policy, baseline, jitter
        self.state: State = Idle()
        self.now = 0.0
        self.has_warned_of_no_room = False
        self._commands: list[Command] = []

    def handle(self, event: Event, now: float) -> list[Command]:
        self.now, self._commands = now, []
        match event:
            case Tick():
                following = self.state.on_tick(self, event)
            case StartFailed():
                following = self.cannot_start(str(event))
            case _:
                following = self.state.on_event(self, event)
        self.state = following or self.state
        return self._commands

    def next_subject(self, run: Run) -> Subject | None:
        """Choose the promoted model first, and then the newest checkpoint, skipping older ones."""
        if self.baseline and not run.evaluation.has_baseline:
            return self.baseline
        if run.checkpoints and not (newest := run.checkpoints[-1]).is_evaluated:
            return Subject(source_of(run, newest), newest)
        return None

    def do(self, *commands: Command) -> None:
        self._commands += commands

    def cannot_start(self, problem: str) -> "State":
        error = Error(StartFailed.__name__, problem, "final")
        self.do(Evaluated(commit=None, error=error))
        return self.give_up(error, f"its worker cannot be started. {problem}")

    def give_up(self, error: Error, reason: str) -> "State":
        outlook = f"Training goes on, and the run will end ERRORED with {error}"
        self.do(e.Warn(f"The evaluation is given up: {reason.rstrip('.')}. {outlook}"))
        return Ended(replace(error, message=f"in evaluate, {error.message}"))


class State:
    """Each method returns the next state, or None if the machine stays in this one."""

    def on_tick(self, machine: EvaluationMachine, tick: Tick) -> "State | None":
        return None

    def on_event(self, machine: EvaluationMachine, event: Event) -> "State | None":
        return None


class Idle(State):
    """There is nothing to score. The worker is kept, unless training needs its resources."""

    def on_tick(self, machine: EvaluationMachine, tick: Tick) -> State | None:
        if tick.is_stopped:
            return Ended()
        if tick.training_lacks_room:
            machine.do(ReleaseWorker())
        if machine.next_subject(tick.run):
            return self.on_work(machine, tick)
        return Ended() if tick.training == "over" else None

    def on_work(self, machine: EvaluationMachine, tick: Tick) -> State | None:
        """Called on each tick on which there is something to score."""
        return None if tick.training == "not begun" else Placing()


@dataclass
class BackingOff(Idle):
    """The last call failed, and the failure policy has asked for a pause before the next."""

    until: float

    def on_work(self, machine: EvaluationMachine, tick: Tick) -> State | None:
        return Placing() if machine.now >= self.until else None


@dataclass
class Placing(Idle):
    """The machine waits for a worker. The wait has a deadline only once training is over."""

    deadline: float = math.inf
    waiting_for: str = "the cluster"

    def on_work(self, machine: EvaluationMachine, tick: Tick) -> State | None:
        timeout_s = machine.budgets.start_timeout_s
        if tick.training == "over":
            self.deadline = min(self.deadline, machine.now + timeout_s)
        if machine.now > self.deadline:
            waited = f"{timeout_s:g} s of waiting for {self.waiting_for}"
            return machine.cannot_start(f"Gave up after {waited}.")
        if not tick.training_lacks_room:
            machine.do(e.Place(keep=frozenset()))
        return None

    def on_event(self, machine: EvaluationMachine, event: Event) -> State | None:
        match event:
            case e.Placed():
                machine.do(ScoreNext())
            case Launched(subject, number):
                return Scoring(subject, number)
            case e.Unplaced(what, lacks_room):
                self.waiting_for, is_training = what, self.deadline == math.inf
                if lacks_room and is_training and not machine.has_warned_of_no_room:
                    machine.has_warned_of_no_room = True
                    text = f"The evaluation waits for {what}, or else for training to end."
                    machine.do(e.Warn(text))
        return None


@dataclass
class Scoring(State):
    """The job's function runs on the worker. It reports its scores just before it returns."""

    subject: Subject
    number: int
    scores: Metrics = field(default_factory=dict)

    def on_tick(self, machine: EvaluationMachine, tick: Tick) -> State | None:
        is_cut_short = tick.is_stopped or tick.has_notice or not tick.is_connected
        return self._stop(machine, None) if is_cut_short else None

    def on_event(self, machine: EvaluationMachine, event: Event) -> State | None:
        timeout_s = machine.budgets.stall_timeout_s
        match event:
            case m.Output():
                machine.do(event)
                for point in event.points:
                    self.scores |= point.metrics
            case m.Returned():
                return self._stop(machine, self.scores)
            case m.Failed(error):
                return self._stop(machine, replace(error, rank=None))
            case m.Lost(reason):
                error = Error("WorkerLost", f"the evaluation's worker {reason}", "lost")
                return _conclude(machine, self.subject, error)
            case m.Status() if (
                event.attempt == self.number and 0 < (timeout_s or 0) < event.quiet_s
            ):
                fix = "If that is normal, call heartbeat() or raise failure.stall_timeout_s."
                error = Error("Stalled", f"it was silent for {timeout_s:g} s. {fix}", "stall")
                return self._stop(machine, error)
        return None

    def _stop(self, machine: EvaluationMachine, result: Metrics | Error | None) -> State:
        machine.do(e.Send(m.Stop()))
        deadline = machine.now + bounds.FAILED_EXIT_S + bounds.BRIEF_WAIT_S
        return Stopping(self.subject, result, deadline)


@dataclass
class Stopping(State):
    """The worker ends the function's process. A worker that misses the deadline is killed."""

    subject: Subject
    result: Metrics | Error | None
    """None if a stop or an eviction cut the call short, which does not count as a failure."""
    deadline: float

    def on_tick(self, machine: EvaluationMachine, tick: Tick) -> State | None:
        if machine.now <= self.deadline:
            return None
        machine.do(e.KillWorker(0, "could not kill its evaluation"))
        return _conclude(machine, self.subject, self.result)

    def on_event(self, machine: EvaluationMachine, event: Event) -> State | None:
        match event:
            case m.Output():
                machine.do(event)
            case m.Stopped():
                machine.do(e.Send(m.StoreOutputs()))
                return StoringOutputs(self.subject, self.result)
            case m.Lost():
                return _conclude(machine, self.subject, self.result)
        return None


@dataclass
class StoringOutputs(State):
    """The worker stores the files that the function wrote.

    The machine waits for that, because the run's clean-up removes files that are stored in part.
    """

    subject: Subject
    result: Metrics | Error | None

    def on_tick(self, machine: EvaluationMachine, tick: Tick) -> State | None:
        can_wait = tick.is_connected and not tick.is_stopped
        return None if can_wait else _conclude(machine, self.subject, self.result)

    def on_event(self, machine: EvaluationMachine, event: Event) -> State | None:
        is_over = isinstance(event, m.OutputsStored | m.Lost)
        return _conclude(machine, self.subject, self.result) if is_over else None


@dataclass
class Blaming(State):
    """The call failed. That counts as a failure unless a notice or a lost cluster explains it."""

    subject: Subject
    error: Error

    def on_tick(self, machine: EvaluationMachine, tick: Tick) -> State:
        if tick.has_notice or not tick.is_connected:
            return Idle()
        machine.do(Evaluated(commit=self.subject.commit_index, error=self.error))
        return Failed(self.subject, self.error)


@dataclass
class Failed(State):
    """The failure is in the run's log, from which the failure policy decides what follows."""

    subject: Subject
    error: Error

    def on_tick(self, machine: EvaluationMachine, tick: Tick) -> State:
        subject, error = self.subject, self.error
        failed = f"Scoring {subject} failed with {str(error).rstrip('.')}"
        history = tick.run.evaluation
        match machine.policy.after_evaluation(history, machine.budgets, machine.jitter()):
            case Retry(delay_s, reason):
                machine.do(e.Warn(f"{failed}. Retrying: {reason}."))
                return BackingOff(machine.now + delay_s)
            case GiveUp(reason) if subject.commit:
                return machine.give_up(
                    replace(error, message=f"{subject}: {error.message}"), reason
                )
        # Today's code may be unable to load the promoted model. If that ended the run, no later
        # model could ever replace it.
        warning = e.Warn(f"{failed}. Its stored score will be compared instead.")
        machine.do(Evaluated(commit=None), warning)
        return Idle()


@dataclass
class Ended(State):
    """Nothing more will be scored. There is an error if the evaluation was given up."""

    error: Error | None = None


def _conclude(
    machine: EvaluationMachine, subject: Subject, result: Metrics | Error | None
) -> State:
    """End a call, and record its scores if it has any."""
    if isinstance(result, Error):
        # A lost cluster first shows as a lost worker, so ask the cluster before blaming the call.
        machine.do(EndCall(), e.ProbeCluster())
        return Blaming(subject, result)
    if result is not None and (commit := subject.commit):
        machine.do(Evaluated(commit=commit.index, metrics=result), ShowScores(commit, result))
    elif result is not None:
        scores = {f"baseline_{name}": value for name, value in result.items()}
        machine.do(Evaluated(commit=None, metrics=scores))
    machine.do(EndCall())
    return Idle()
