"""Stands in for Ray with one node of plain processes. All above `connection.Driver` is real."""

import os
import socket
import threading
import uuid
from collections import Counter
from concurrent.futures import Future
from types import SimpleNamespace

from relight.runtime.cluster import connection
from relight.runtime.cluster.nodes import RayNode
from relight.runtime.cluster.reservations import ReservationState
from relight.runtime.embedded import ray_head
from relight.runtime.protocol import messages as m
from tests.plain.worker import ADDRESS, Actor

NODE = "f" * 56
RESOURCES = {"CPU": 8}


def listen():
    """Return a socket that answers as a head and a raylet do, by accepting connections."""
    listener = socket.create_server((ADDRESS, 0))

    def accept():
        while True:
            listener.accept()[0].close()

    threading.Thread(target=accept, daemon=True).start()
    return f"{ADDRESS}:{listener.getsockname()[1]}"


def install(patch, head, node_env):
    """Workers of `cluster: local` get the controller's variables, and others get `node_env`."""
    embedded = SimpleNamespace(address=lambda *_: head, stop=lambda: None)
    patch.setattr(ray_head, "start", lambda job: embedded)
    patch.setattr(connection, "own_address", lambda: None)
    patch.setattr(connection, "Driver", lambda wake, env=None: PlainDriver(node_env))


class PlainDriver:
    """Its methods from `nodes` on are those of `ray_calls.RayCalls`."""

    lost = None

    def __init__(self, node_env):
        self._env, self._lock = node_env, threading.RLock()
        self._asked, self._placed, self._actors = {}, set(), {}
        self._reservations, self._waiting = {}, {}

    def connect(self, address, check, *, embedded):
        self.address, self._env = address, dict(os.environ) if embedded else self._env

    def call(self, method, *arguments):
        with self._lock:
            return getattr(self, method)(*arguments)

    submit = send = call

    def check(self):
        pass

    def probe(self):
        return []

    def close(self):
        for name in list(self._actors):
            self.call("kill_actor", name)

    def nodes(self):
        host, port = connection.host_and_port(self.address)
        return [RayNode(NODE, socket.gethostname(), host, port, RESOURCES, dict(self._free()))]

    def notices(self):
        return {}, {}

    def reserve(self, name, demand, where):
        self._asked[id := uuid.uuid4().hex] = name, Counter(demand)
        self._grant()
        return id

    def reservation(self, id):
        is_placed, (name, _) = id in self._placed, self._asked.get(id, ("", None))
        return ReservationState(id, name, is_placed, not is_placed, NODE if is_placed else None)

    def reservations(self):
        return list(map(self.reservation, self._asked))

    def release(self, id):
        self._asked.pop(id, None)
        self._placed.discard(id)
        self._grant()

    def start_worker(self, name, demand, reservation, runtime_env):
        assert not runtime_env, "only Ray can install a job's packages"
        self._actors[name], self._reservations[name] = Future(), reservation

    def call_actor(self, name, method, *arguments):
        """The worker starts with its first command, whose job says whether it needs torch.

        As under Ray, it waits for its reservation, whose resources may turn out to be taken.
        """
        actor = self._actors[name]
        if not actor.done() and method == "tell" and isinstance(arguments[0], m.Prepare):
            self._waiting[name] = arguments[0]
            self._start_placed()
            (told := Future()).set_result(None)
            return told
        if actor.done():
            return actor.result().call(method, *arguments)
        (no_news := Future()).set_running_or_notify_cancel()
        actor.add_done_callback(lambda _: no_news.set_result([]))
        return no_news

    def kill_actor(self, name):
        if (actor := self._actors.get(name)) and actor.done():
            actor.result().process.kill()
            actor.result().process.wait()

    def _start_placed(self):
        for name in [name for name in self._waiting if self._reservations[name] in self._placed]:
            prepare = self._waiting.pop(name)
            self._actors[name].set_result(
                actor := Actor(NODE, prepare.job, self._env, is_warm=True)
            )
            actor.call("tell", prepare)

    def _free(self):
        free = Counter(RESOURCES)
        for id in self._placed:
            free.subtract(self._asked[id][1])
        return free

    def _grant(self):
        for id, (_, demand) in self._asked.items():
            if id not in self._placed and demand <= self._free():
                self._placed.add(id)
        self._start_placed()
