"""The package's API, for asyncio. Whatever waits is a coroutine here.

Requests to the controller run on threads, so they never block the event loop. A
service's methods run on the loop, and may be coroutines.
"""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, TypeVar

from . import _client
from ._callbacks import in_thread
from ._errors import Error, NotServing
from ._gates import Guard, uptime
from ._keys import shard_of_key
from ._model import Event, Group, Order, Route, Status
from ._router import Router
from ._transport import FilePath
from ._worker import ARRIVAL_POLL_SECONDS, BaseWorker, Service

__all__ = [
    "Client",
    "Error",
    "Group",
    "Guard",
    "Map",
    "NotServing",
    "Order",
    "Route",
    "Router",
    "Service",
    "Watch",
    "Worker",
    "shard_of_key",
]

_P = ParamSpec("_P")
_T = TypeVar("_T")


async def _run(function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    return await asyncio.wrap_future(in_thread(function, *args, **kwargs))


def _awaitable(
    method: Callable[Concatenate[Any, _P], _T],
) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T]]:
    @functools.wraps(method)
    async def wrapper(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return await _run(method, self._blocking, *args, **kwargs)

    return wrapper


class Client:
    """As `shardwright.Client`. Cancelling a change does not take it back."""

    def __init__(
        self,
        endpoints: str | Iterable[str],
        *,
        timeout: float = 10.0,
        token: str | None = None,
        token_file: FilePath | None = None,
        tls_ca: FilePath | None = None,
    ) -> None:
        self._blocking = _client.Client(
            endpoints,
            timeout=timeout,
            token=token,
            token_file=token_file,
            tls_ca=tls_ca,
        )

    def map(self, name: str) -> "Map":
        """A handle on a map. This sends no request."""
        return Map(self._blocking.map(name))

    create_map = _awaitable(_client.Client.create_map)
    maps = _awaitable(_client.Client.maps)
    close = _awaitable(_client.Client.close)


class Map:
    """As `shardwright.Map`."""

    def __init__(self, blocking: _client.Map) -> None:
        self.name = blocking.name
        self._blocking = blocking

    join = _awaitable(_client.Map.join)
    leave = _awaitable(_client.Map.leave)
    move = _awaitable(_client.Map.move)
    update = _awaitable(_client.Map.update)
    add_shards = _awaitable(_client.Map.add_shards)
    remove_shards = _awaitable(_client.Map.remove_shards)
    add_rule = _awaitable(_client.Map.add_rule)
    remove_rule = _awaitable(_client.Map.remove_rule)
    grow = _awaitable(_client.Map.grow)
    rebalance = _awaitable(_client.Map.rebalance)
    apply = _awaitable(_client.Map.apply)
    query = _awaitable(_client.Map.query)
    info = _awaitable(_client.Map.info)
    configure = _awaitable(_client.Map.configure)
    delete = _awaitable(_client.Map.delete)
    status = _awaitable(_client.Map.status)
    retry = _awaitable(_client.Map.retry)
    permit = _awaitable(_client.Map.permit)
    cancel_permit = _awaitable(_client.Map.cancel_permit)
    report_loads = _awaitable(_client.Map.report_loads)
    locate = _awaitable(_client.Map.locate)
    router = _awaitable(_client.Map.router)

    async def settled(self, timeout: float | None = None) -> Status:
        """Waits until every shard is served by its target. Raises `TimeoutError`."""
        started = asyncio.get_running_loop().time()
        while True:
            # One look at a time, so that no thread goes on after a cancellation.
            try:
                return await _run(self._blocking.settled, 0)
            except TimeoutError:
                waited = asyncio.get_running_loop().time() - started
                if timeout is not None and waited >= timeout:
                    raise
            await asyncio.sleep(0.05)

    async def watch(
        self, after: int | None = None, generation: int | None = None
    ) -> "Watch":
        """Follows the versions after `after`, or after the newest."""
        return Watch(await _run(self._blocking.watch, after, generation))


class Watch:
    """As `shardwright.Watch`. A cancelled wait loses no event."""

    def __init__(self, blocking: _client.Watch) -> None:
        self._blocking = blocking
        self._next: Future[Event | None] | None = None

    def __aiter__(self) -> "Watch":
        return self

    async def __anext__(self) -> Event:
        self._next = self._next or in_thread(lambda: next(self._blocking, None))
        event = await asyncio.wrap_future(self._next)
        self._next = None
        if event is None:
            raise StopAsyncIteration
        return event

    def close(self) -> None:
        """Ends the iteration."""
        self._blocking.close()

    async def __aenter__(self) -> "Watch":
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class Worker(BaseWorker):
    """As `shardwright.Worker`, with the same options. Use it in `async with`.

    The worker does not renew its lease while the event loop is blocked, so a service
    that hangs loses its shards to one that works.
    """

    def __init__(self, map: Map, group: str, service: Service, **options: Any) -> None:
        if not isinstance(map, Map):
            raise TypeError("the map must come from a shardwright.aio.Client")
        super().__init__(map._blocking, group, service, **options)
        self._ended: asyncio.Future[None] | None = None

    async def start(self) -> None:
        """Raises if the controller refuses it. While it must wait, it tries again."""
        starting = in_thread(self._start, asyncio.get_running_loop())

        def abandon(_: object) -> None:
            if not starting.exception():
                in_thread(self._exit)

        try:
            await asyncio.wrap_future(starting)
        except asyncio.CancelledError:
            # The thread goes on, and nobody else would stop its worker.
            starting.add_done_callback(abandon)
            raise

    async def wait_guard(self, key: str | bytes, timeout: float = 5.0) -> Guard:
        """`guard_key`, but it waits for a shard that is about to arrive here."""
        deadline = uptime() + timeout
        while (guard := self._guard_unless_arriving(key, deadline)) is None:
            await asyncio.sleep(ARRIVAL_POLL_SECONDS)
        return guard

    async def leave(self, timeout: float | None = None) -> None:
        """Leaves the map, and returns once every shard has been handed off."""
        self._stop(for_restart=False)
        await self.stopped(timeout)
        self._check_has_left()

    async def restart(self) -> None:
        """Releases every shard, and keeps the assignment for a successor of this name."""
        self._stop(for_restart=True)
        await self.stopped()

    async def stopped(self, timeout: float | None = None) -> None:
        """Waits until the worker stops. Raises its error, or `TimeoutError`."""
        if self._ended is None:
            self._ended = asyncio.wrap_future(self._started()[1])
        await asyncio.wait([self._ended], timeout=timeout)
        if self._ended.done():
            return self._ended.result()
        self._wait(0)

    async def __aenter__(self) -> "Worker":
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await _run(self._exit)
