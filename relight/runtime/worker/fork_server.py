"""The fork server: a process with the heavy libraries imported, from which trainers are forked.

It holds no CUDA context, no threads and no user code. The worker starts it, and sends it requests,
through `forks.py`. Each forked trainer has a reaper as its parent. The reaper kills the trainer's
descendants when the trainer exits, and the trainer too when the worker hangs up or dies.
"""

import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from relight.runtime.files import open_files
from relight.runtime.protocol.channel import Channel
from relight.runtime.protocol.messages import Variables
from relight.runtime.trainer import main as trainer
from relight.runtime.trainer import rendezvous
from relight.runtime.worker import output_sync, preloading, reaper


def main(fd: int, modules: Sequence[str]) -> None:
    # Ray's workers pass on a signal mask and dispositions that no user's code expects.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.set_inheritable(fd, False)
    gc.disable()
    preloading.import_all(modules)
    _serve(Channel(fd))


def _serve(worker: Channel) -> NoReturn:
    """Fork a process for each of the worker's requests, until the worker is gone."""
    gc.freeze()  # Otherwise each fork's first collection would touch, and so copy, every page.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while request := worker.receive():
        role, *arguments = request
        life, *fds = worker.receive_fds()
        if os.fork() == 0:
            worker.close()
            if role == "outputs":  # It has no reaper, since its work begins when the worker dies.
                os.setsid()
                _exit_after(partial(output_sync.store_after_worker, life, *arguments))
            _exit_after(
                partial(_be_reaper, Channel(life), partial(_ROLES[role], *arguments, *fds), fds)
            )
        for fd in (life, *fds):
            os.close(fd)
    os._exit(0)


def _be_reaper(life: Channel, work: Callable[[], object], fds: Sequence[int]) -> None:
    """Act as the reaper: run `work` in a child, and send the worker its pid and its exit code."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    reaper.adopt_orphans()
    if (pid := os.fork()) == 0:
        life.close()
        os.setpgid(0, 0)
        gc.enable()
        _exit_after(work)
    for fd in fds:
        os.close(fd)
    life.send(pid)
    life.send([code := reaper.wait_or_kill(pid, until=life.receive)])
    open_files.record(code)
    reaper.kill_descendants()


def _serve_warm(
    modules: Mapping[str, Variables], env: dict[str, str], sets_variables: bool, fd: int
) -> None:
    """Become the warm fork server, which also preloads the libraries that a trainer imported."""
    worker = Channel(fd)
    gc.disable()
    worker.send(preloading.preload(modules, env, sets_variables))
    _serve(worker)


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
    "fork server": _serve_warm,
}


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
