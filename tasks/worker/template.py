"""The template: a process with the heavy libraries imported, from which trainers are forked.

It holds no CUDA context, no threads and no user code. Each fork has a keeper as its parent, which
kills the fork's whole family when the fork exits or the slot lets go, even by dying.
"""

import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

from relight.tasks.worker import keeper, output_sync, preload, rendezvous, trainer
from relight.tasks.worker.channel import Channel


def main(fd: int, modules: Sequence[str]) -> None:
    # Ray's workers pass on a signal mask and dispositions that no user's code expects.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.set_inheritable(fd, False)
    gc.disable()
    for module in modules:
        with suppress(Exception):  # the trainer imports it again, and reports why that fails
            import_module(module)
    _serve(Channel(fd))


def _serve(slot: Channel) -> NoReturn:
    gc.freeze()  # or each fork's first collection would touch, and so copy, every page
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while request := slot.receive():
        role, *arguments = request
        life, *fds = slot.receive_fds()
        if os.fork() == 0:
            slot.close()
            if role == "outputs":  # it has no keeper, as its work begins when the slot is gone
                os.setsid()
                _exit_after(partial(output_sync.store_after_slot, life, *arguments))
            _exit_after(partial(_keep, Channel(life), partial(_ROLES[role], *arguments, *fds), fds))
        for fd in (life, *fds):
            os.close(fd)
    os._exit(0)


def _keep(life: Channel, work: Callable[[], object], fds: Sequence[int]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    keeper.adopt_orphans()
    if (pid := os.fork()) == 0:
        life.close()
        os.setpgid(0, 0)
        gc.enable()
        _exit_after(work)
    for fd in fds:
        os.close(fd)
    life.send(pid)
    life.send([keeper.wait_or_kill(pid, until=life.receive)])
    keeper.kill_descendants()


def _warm(modules: list[str], env: dict[str, str], fd: int) -> None:
    """Become a second template, which also holds what a trainer turned out to import."""
    slot = Channel(fd)
    gc.disable()
    if (frozen := preload.imports(modules, env)) is not None:
        slot.send(frozen)
        _serve(slot)


def _exit_after(work: Callable[[], object]) -> NoReturn:
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


_ROLES: dict[str, Callable[..., Any]] = {
    "trainer": trainer.main,
    "rendezvous": rendezvous.serve,
    "template": _warm,
}

if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
