"""Proposes trials' parameters and prunes them, through an Optuna study that lives in memory.

The sweep's log is the lasting record: the study is built from its trials again at each resume.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import optuna
import xxhash
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState

from relight.schema.job.sweep import LISTS, Kind, Sweep
from relight.schema.run import Status, Trial

REDUCTION = 3
"""Each rung is this many times as far as the last, and one trial in this many passes it."""
MAX_RANDOM_TRIALS = 10


class Search:
    def __init__(self, settings: Sweep, sweep_id: str, trials: Sequence[Trial]) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._settings = settings
        self._space = {key: _distribution(*each) for key, each in settings.dimensions.items()}
        self._first_rung = min((step for trial in trials for step in trial.rungs), default=None)
        with warnings.catch_warnings(action="ignore"):
            sampler = optuna.samplers.TPESampler(
                # Another seed at each resume, or it would propose its first trials again.
                seed=xxhash.xxh32_intdigest(f"{sweep_id}/{len(trials)}".encode()),
                n_startup_trials=min(MAX_RANDOM_TRIALS, max(settings.count // 3, 3)),
                constant_liar=True,
            )
        self._study = optuna.create_study(
            direction="minimize" if settings.mode == "min" else "maximize",
            sampler=sampler,
            pruner=optuna.pruners.SuccessiveHalvingPruner(1, REDUCTION),
        )
        self._open: dict[int, optuna.Trial] = {}
        for trial in trials:
            self._ask(trial.number, trial.params)
            for rung, value in sorted(trial.rungs.items()):
                self.falls_behind(trial.number, rung, value)
            self.tell(trial)

    def propose(self, number: int) -> dict[str, Any]:
        params = self._ask(number, self._settings.grid_point(number)).params
        return {
            key: values[params[key]] if kind in LISTS else params[key]
            for key, (kind, values) in self._settings.dimensions.items()
        }

    def rung_at(self, step: int) -> int | None:
        """The highest rung at or below this step. The lowest is at the sweep's first value."""
        rung = self._first_rung = self._first_rung or max(step, 1)
        while rung * REDUCTION <= step:
            rung *= REDUCTION
        return rung if rung <= step else None

    def falls_behind(self, number: int, rung: int, value: float) -> bool:
        """Report a trial's value at a rung, and say whether the pruner would stop the trial."""
        assert self._first_rung
        self._open[number].report(value, rung // self._first_rung)
        return self._open[number].should_prune()

    def tell(self, trial: Trial) -> None:
        """Note how a trial has ended. One that may yet go on stays open."""
        if trial.status == Status.FINISHED and trial.score is not None:
            self._study.tell(self._open.pop(trial.number), trial.score)
        elif trial.status in ("PRUNED", Status.FINISHED, Status.ERRORED):
            state = TrialState.PRUNED if trial.status == "PRUNED" else TrialState.FAIL
            self._study.tell(self._open.pop(trial.number), state=state)

    def _ask(self, number: int, fixed: dict[str, Any]) -> optuna.Trial:
        """Open a trial in the study with these values. Any outside today's space is drawn anew."""
        known: dict[str, Any] = {}
        for key, (kind, values) in self._settings.dimensions.items():
            value = fixed.get(key)
            if kind in LISTS and key in fixed and value in values:
                known[key] = values.index(value)
            elif kind not in LISTS and type(value) in (int, float):
                known |= {key: value} if values[0] <= value <= values[1] else {}
        self._study.enqueue_trial(known)
        self._open[number] = self._study.ask(self._space)
        return self._open[number]


def _distribution(kind: Kind, values: list[Any]) -> BaseDistribution:
    """Build Optuna's distribution. A list's is of positions, as Optuna takes only plain values."""
    if kind in LISTS:
        return CategoricalDistribution(range(len(values)))
    if kind == "int":
        return IntDistribution(*values)
    return FloatDistribution(values[0], values[1], log=kind == "loguniform")
