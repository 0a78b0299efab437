"""The owner's handle on a slot: its reservation, its actor, and the stream of its news."""

import asyncio
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from relight.tasks.cluster import Machine
from relight.tasks.inbox import Inbox
from relight.tasks.worker import messages as m
from relight.tasks.worker.slot import Slot

SILENCE_S = 10
NODE_LABEL = "ray.io/node-id"

_Actor: Any = ray.remote(concurrency_groups={"poll": 1})(Slot)  # type: ignore[call-overload]


class Reservation:
    """One worker's resources. Each is a placement group, so that a resize keeps the others."""

    def __init__(self, name: str, demand: Mapping[str, float], where: str | None) -> None:
        self.group = ray.util.placement_group(
            [dict(demand)],
            name=name,
            bundle_label_selector=[{NODE_LABEL: where}] if where else None,
        )

    def is_placed(self) -> bool:
        return bool(ray.util.placement_group_table(self.group)["state"] == "CREATED")

    def node(self) -> str | None:
        """Where Ray has put it, if anywhere."""
        return ray.util.placement_group_table(self.group)["bundles_to_node_id"].get(0) or None

    def release(self) -> None:
        ray.util.remove_placement_group(self.group)


class Listener:
    """One thread that keeps a long poll open to every slot."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()

    def close(self) -> None:
        async def finish() -> None:
            for task in (tasks := asyncio.all_tasks() - {asyncio.current_task()}):
                assert task
                task.cancel()
            await asyncio.gather(*filter(None, tasks), return_exceptions=True)
            self.loop.stop()

        asyncio.run_coroutine_threadsafe(finish(), self.loop)
        self._thread.join(2)
        if not self.loop.is_running():
            self.loop.close()


class SlotHandle:
    def __init__(
        self,
        machine: Machine,
        demand: Mapping[str, float],
        reservation: Reservation,
        listener: Listener,
        inbox: Inbox,
    ) -> None:
        self.machine, self.demand, self.reservation = machine, demand, reservation
        self.ready: m.Ready | None = None
        self.lost: str | None = None
        self.silence_s = SILENCE_S
        self.stack: Future[m.Stack] = Future()
        resources = dict(demand)
        self._actor = _Actor.options(
            num_cpus=resources.pop("CPU", 0),
            num_gpus=resources.pop("GPU", 0),
            memory=resources.pop("memory", None),
            resources=resources,
            scheduling_strategy=PlacementGroupSchedulingStrategy(reservation.group),
            enable_task_events=False,
        ).remote()
        self._following = asyncio.run_coroutine_threadsafe(self._follow(inbox), listener.loop)

    def tell(self, command: m.Command) -> None:
        if not self.lost:
            self._actor.tell.remote(command)

    def close(self) -> Future[None] | None:
        """Have the slot tidy its node. One that is not up yet, or is lost, is simply killed."""
        return self._actor.tell.remote(m.Close()).future() if self.ready and not self.lost else None

    def kill(self) -> None:
        self._following.cancel()
        ray.kill(self._actor)

    async def _follow(self, inbox: Inbox) -> None:
        started = False
        while True:
            reply = asyncio.wrap_future(self._actor.poll.remote().future())
            reply.add_done_callback(lambda reply: reply.cancelled() or reply.exception())
            # Counted in ticks and not on the clock, so that our own pause is not their silence.
            silent_s = 0
            while not (await asyncio.wait([reply], timeout=1))[0]:
                silent_s += started
                if silent_s >= self.silence_s:
                    inbox.put((self, [m.Lost(f"has been silent for {silent_s} s")]))
                    return
            if death := reply.exception():
                inbox.put((self, [m.Lost(_how_it_died(death))]))
                return
            started = True
            for news in (batch := reply.result()):
                if isinstance(news, m.Stack):  # asked for by threads that don't read the inbox
                    with suppress(Exception):
                        self.stack.set_result(news)
            inbox.put((self, batch))
            for _ in range(20):  # bounded, or the slot would take us for dead
                if inbox.is_full:
                    await asyncio.sleep(0.1)


def _how_it_died(death: BaseException) -> str:
    if isinstance(death, ray.exceptions.OutOfMemoryError) or "low on memory" in str(death):
        return "was killed by Ray, as its node ran low on memory"
    return "died"
