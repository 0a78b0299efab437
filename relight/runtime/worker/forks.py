"""The worker's handles on its fork servers, and on the processes that they fork.

`fork_server.py` is the other side. The plain fork server holds only the heavy libraries, such as
torch. The warm one is forked from it, and adds the libraries that the user's code imported.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

from relight.runtime.protocol.channel import Channel
from relight.runtime.protocol.messages import Variables
from relight.storage.threads import background


class Fork:
    """A forked process, seen through its reaper."""

    def __init__(self, server: Channel, request: tuple[object, ...], fds: Sequence[int]) -> None:
        self._life, theirs = Channel.pair()
        server.send(request, [theirs, *fds])
        os.close(theirs)
        self.pid: int | None = None
        """The process's id. It is known once `started` is set, unless the fork server is dead."""
        self.code: int | None = None
        """The exit code. It is known once `exited` is set, and stays None if `kill` ended it."""
        self.started, self.exited, self.gone = (threading.Event() for _ in range(3))
        background(self._follow)

    def kill(self) -> None:
        """Kill the process and all of its descendants. `gone` is set once that is done."""
        self._life.hang_up()

    def signal(self, number: int) -> None:
        if self.pid and not self.exited.is_set():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _follow(self) -> None:
        self.pid = self._life.receive()
        self.started.set()
        if (ending := self._life.receive()) is None and self.pid:
            with suppress(ProcessLookupError):  # the reaper itself was killed
                os.killpg(self.pid, signal.SIGKILL)
        [self.code] = ending or [-signal.SIGKILL]
        self.exited.set()
        self._life.receive()
        self._life.close()
        self.gone.set()


def outliving(server: Channel, request: tuple[object, ...]) -> Channel:
    """Fork a process that outlives the worker, and return a channel to it.

    The process starts its work when that channel is closed, as it is when the worker dies.
    """
    life, theirs = Channel.pair()
    server.send(request, [theirs])
    os.close(theirs)
    return life


class ForkServers:
    """The plain fork server, and the warm one that is made from what a trainer imported."""

    def __init__(self, modules: Sequence[str], env: Mapping[str, str]) -> None:
        self._modules, self._env = modules, env
        self._lock = threading.Lock()
        self._may_warm = env.get("RELIGHT_PRELOAD") != "0"
        self._warming: Fork | None = None
        self._warm: tuple[Channel, Variables] | None = None
        self._start()

    def plain(self) -> Channel:
        """Return the plain fork server, after starting it again if it has died."""
        with self._lock:
            if self._process.poll() is not None:
                self._plain.close()
                self._start()
            return self._plain

    def warm(self, env: Mapping[str, str]) -> Channel | None:
        """Return the warm server, unless its imports read variables that differ in this `env`."""
        with self._lock:
            if not (self._warm and self._warming):
                return None
            channel, frozen = self._warm
            is_same = all(env.get(name) == value for name, value in frozen.items())
            if is_same and not self._warming.exited.is_set():
                return channel
            self._cool()
            return None

    def learn(
        self, modules: Mapping[str, Variables], env: dict[str, str], sets_variables: bool = False
    ) -> None:
        """Start the warm server unless there is one, and wait until it is ready or has failed."""
        plain = self.plain()
        with self._lock:
            if self._warming or not self._may_warm or not modules:
                return
            channel, theirs = Channel.pair()
            request = "fork server", modules, env, sets_variables
            self._warming = warming = Fork(plain, request, [theirs])
            os.close(theirs)
        frozen = channel.receive()
        with self._lock:
            if frozen is not None and self._warming is warming:
                self._warm = channel, frozen
            else:
                channel.close()

    def distrust(self) -> None:
        """Use only the plain fork server from now on, as preloading may have broken a library."""
        with self._lock:
            self._may_warm = False
            self._cool()

    def close(self) -> None:
        self.distrust()
        self._process.kill()
        self._process.wait()

    def _start(self) -> None:
        self._plain, theirs = Channel.pair()
        self._process = subprocess.Popen(
            # -P: the folder that Ray happened to start in must not shadow the user's modules.
            [
                sys.executable,
                "-Pum",
                "relight.runtime.worker.fork_server",
                str(theirs),
                *self._modules,
            ],
            env=self._env,
            pass_fds=[theirs],
            stdin=subprocess.DEVNULL,
        )
        os.close(theirs)

    def _cool(self) -> None:
        if self._warming:
            self._warming.kill()
        if self._warm:
            self._warm[0].close()
        self._warming = self._warm = None
