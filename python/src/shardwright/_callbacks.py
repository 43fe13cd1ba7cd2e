"""Runs a service's callbacks for the worker, which has an event loop of its own."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_T = TypeVar("_T")


def in_thread(function: Callable[..., _T], *args: Any, **kwargs: Any) -> Future[_T]:
    """Runs a call that may block. Unlike a pool's, its thread never delays an exit."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:  # noqa: BLE001 (the future has it)
            future.set_exception(as_exception(error))

    threading.Thread(target=run, name="shardwright", daemon=True).start()
    return future


def as_exception(error: BaseException) -> Exception:
    """A SystemExit or a cancellation in a callback is its failure, not the worker's."""
    is_plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
    return (
        error
        if isinstance(error, Exception) and is_plain
        else RuntimeError(repr(error))
    )


class Callbacks:
    """Calls a service's methods on threads or, given its `loop`, as tasks there."""

    def __init__(self, service: object, loop: asyncio.AbstractEventLoop | None) -> None:
        self._service = service
        self._loop = loop

    def has(self, name: str) -> bool:
        return hasattr(self._service, name)

    def start(self, name: str, *args: Any) -> tuple[Future[Any], Callable[[], object]]:
        """The call's result, which comes once it has really ended, and what cancels it."""
        method, loop = getattr(self._service, name), self._loop
        if loop is None:
            return in_thread(method, *args), lambda: None
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        tasks: list[asyncio.Task[Any]] = []

        async def call() -> Any:
            try:
                result = method(*args)
                return await result if inspect.isawaitable(result) else result
            except BaseException as error:
                raise as_exception(error) from error

        def finish(task: asyncio.Task[Any]) -> None:
            error = RuntimeError("cancelled") if task.cancelled() else task.exception()
            future.set_exception(error) if error else future.set_result(task.result())

        def begin() -> None:
            tasks.append(loop.create_task(call()))
            tasks[0].add_done_callback(finish)

        loop.call_soon_threadsafe(begin)
        return future, lambda: loop.call_soon_threadsafe(lambda: tasks[0].cancel())

    async def until_responsive(self) -> None:
        """A service whose loop is blocked serves nothing, so it gets no renewal."""
        if self._loop is not None:
            turn = asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self._loop)
            await asyncio.wrap_future(turn)
