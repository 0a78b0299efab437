"""Middleware that retries a request to Prefect's server when SQLite is busy with another writer.

A transaction that reads and then writes fails at once if the database is busy, and Prefect answers
503. Its UI does not try again, so a click on Run or Cancel is lost, and its client waits seconds.
"""

import tenacity
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from relight import bounds


class RetryWhenBusy:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        received: list[Message] = []
        has_answered = False

        async def answer(message: Message) -> None:
            nonlocal has_answered
            has_answered = True
            await send(message)

        async def handle() -> None:
            unread = received.copy()

            async def replay() -> Message:
                if unread:
                    return unread.pop(0)
                received.append(await receive())
                return received[-1]

            await self._app(dict(scope), replay, answer)

        await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(lambda error: _is_busy(error) and not has_answered),
            wait=tenacity.wait_random_exponential(multiplier=0.02, max=0.5),
            stop=tenacity.stop_after_delay(bounds.SQLITE_BUSY_S),
            reraise=True,
        )(handle)


def _is_busy(error: BaseException) -> bool:
    cause = getattr(error, "orig", None)  # what SQLAlchemy wraps
    return getattr(cause, "sqlite_errorname", "").startswith("SQLITE_BUSY")
