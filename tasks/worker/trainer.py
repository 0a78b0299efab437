"""The trainer: the process that runs the user's code for one rank in one attempt."""

import atexit
import faulthandler
import gc
import inspect
import os
import runpy
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from relight.integrations import ray_train
from relight.integrations.imports import when_imported
from relight.schema.errors import Error
from relight.schema.reference import Reference
from relight.tasks.worker import blame, rendezvous, user_code
from relight.tasks.worker.channel import Channel
from relight.tasks.worker.lookout import Lookout
from relight.tasks.worker.messages import Failed, Returned
from relight.tasks.worker.trainer_messages import Alive, Start
from relight.tasks.worker.trainer_session import TrainerSession
from relight.training import session

STACK_SIGNAL = signal.SIGRTMIN + 5  # SIGUSR1 and SIGUSR2 belong to the user's libraries


def main(channel_fd: int, output_fd: int, stack_fd: int, *buffer_fds: int) -> None:
    slot = Channel(channel_fd)
    for fd in (1, 2):
        os.dup2(output_fd, fd)
    os.close(output_fd)
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, stack_fd)
    _reseed()

    start: Start | None = slot.receive()
    if start is None:
        return
    os.environ.update(start.launch.env)
    os.chdir(start.working_dir)
    session.install(calls := TrainerSession(slot, start.launch, buffer_fds))
    Lookout(slot, calls, Reference.parse(start.entrypoint)).start()
    ray_train.install_when_imported()
    when_imported("torch.distributed", rendezvous.never_free_the_group)

    try:
        _run(slot, start)
    except SystemExit as request:
        if request.code not in (None, 0):
            if not isinstance(request.code, int):
                print(request.code, file=sys.stderr)
            _exit(request.code if isinstance(request.code, int) else 1)
    except BaseException as exception:
        _fail(slot, blame.describe(exception))
    # What Python does at exit, less its slow and crash-prone unloading of every module.
    threading._shutdown()  # type: ignore[attr-defined]
    slot.send(Returned())
    atexit._run_exitfuncs()
    gc.collect()
    _exit(0)


def _run(slot: Channel, start: Start) -> None:
    reference = Reference.parse(start.entrypoint)
    if reference.function is None:
        user_code.put_on_path(reference, start.working_dir)
        sys.argv = [reference.source, *start.args]
        try:
            runpy.run_path(reference.source, run_name="__main__")
        except (ImportError, SyntaxError) as typo:
            _fail(slot, blame.describe(typo, loading=True))
        return

    sys.argv = [reference.source]
    try:
        function = user_code.load(start.entrypoint, start.working_dir)
        arguments = _arguments(function, start)
    except Exception as exception:
        _fail(slot, blame.describe(exception, loading=True))
    slot.send(Alive(entry_name=getattr(function, "__name__", None)))
    if start.backend != "none":
        rendezvous.join(start.backend, start.launch.context.device_name, start.stall_timeout_s)
    function(*arguments)


def _arguments(function: Callable[..., Any], start: Start) -> list[Any]:
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise TypeError(f"{start.entrypoint} should be a plain function: calling it runs nothing")
    for arguments in ([start.config], []):
        with suppress(TypeError):
            inspect.signature(function).bind(*arguments)
            return arguments
    raise TypeError(f"{start.entrypoint} should take one argument, the config, or none")


def _reseed() -> None:
    """Or every fork would draw the template's numbers. Python's own generator does this itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _fail(slot: Channel, error: Error) -> NoReturn:
    slot.send(Failed(error))
    _exit(1)


def _exit(code: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(code)
