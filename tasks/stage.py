"""Runs each stage of a run as a Prefect task, with an edge from the one before."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Concatenate, ParamSpec, TypeVar

from prefect import allow_failure, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.states import Completed, Failed

from relight.schema.errors import RelightError
from relight.tasks.cancel import Cancelled
from relight.tasks.owner import Owner

P = ParamSpec("P")
R = TypeVar("R")

_mark: ContextVar[list[State[Any]]] = ContextVar("mark")


def mark(name: str, message: str, *, failed: bool = False) -> None:
    """Set how the running stage shows in the UI."""
    _mark.get().append((Failed if failed else Completed)(name=name, message=message))


def stage(
    name: str, attempt: Callable[[Owner], int] | None = None
) -> Callable[[Callable[Concatenate[Owner, P], R]], Callable[Concatenate[Owner, P], R]]:
    """Arguments and results bypass Prefect, which would walk through them and try to hash them."""

    # Retries are the failure policy's alone.
    @task(
        name=name, task_run_name="{title}", cache_policy=NO_CACHE, persist_result=False, retries=0
    )
    def prefect_task(title: str, work: Callable[[], State[Any] | None]) -> State[Any] | None:
        return work()

    def decorate(
        function: Callable[Concatenate[Owner, P], R],
    ) -> Callable[Concatenate[Owner, P], R]:
        @functools.wraps(function)
        def call(owner: Owner, /, *args: P.args, **kwargs: P.kwargs) -> R:
            results: list[R] = []
            raised: list[Exception] = []

            def work() -> State[Any] | None:
                marks: list[State[Any]] = []
                _mark.set(marks)
                try:
                    results.append(function(owner, *args, **kwargs))
                except Cancelled as cancelled:
                    raised.append(cancelled)
                    mark("Stopped", f"cancelled by {owner.cancel.reason}")
                except RelightError as error:
                    raised.append(error)
                    mark("Failed", str(error), failed=True)
                return marks[-1] if marks else None

            title = f"attempt {attempt(owner)}: {name}" if attempt else name
            before = [allow_failure(owner.last_stage)] if owner.last_stage else None
            owner.last_stage = state = prefect_task(title, work, wait_for=before, return_state=True)
            if raised:
                raise raised[0]
            if not results:
                state.result()  # raises what a bug of ours raised
            return results[0]

        return call

    return decorate
