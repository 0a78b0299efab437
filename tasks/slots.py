"""The owner's handle on a slot: its reservation, its actor, and the stream of its news."""

import asyncio
import threading
import uuid
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress

from relight.tasks.cluster import Machine
from relight.tasks.inbox import Inbox
from relight.tasks.reservations import Reservation
from relight.tasks.worker import messages as m

SILENCE_S = 10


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
        self._driver, self._name = reservation.driver, uuid.uuid4().hex
        self._driver.send("start_slot", self._name, demand, reservation.id)
        self._following = asyncio.run_coroutine_threadsafe(self._follow(inbox), listener.loop)

    def tell(self, command: m.Command) -> None:
        if not self.lost:
            self._driver.send("call_actor", self._name, "tell", command)

    def close(self) -> Future[None] | None:
        """Have the slot tidy its node. One that is not up yet, or is lost, is simply killed."""
        if self.ready and not self.lost:
            return self._driver.submit("call_actor", self._name, "tell", m.Close())
        return None

    def kill(self) -> None:
        self._following.cancel()
        self._driver.send("kill_actor", self._name)

    async def _follow(self, inbox: Inbox) -> None:
        started = False
        while True:
            reply = asyncio.wrap_future(self._driver.submit("call_actor", self._name, "poll"))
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
    if str(death).startswith("OutOfMemoryError") or "low on memory" in str(death):
        return "was killed by Ray, as its node ran low on memory"
    return "died"
