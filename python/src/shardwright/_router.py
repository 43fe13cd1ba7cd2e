"""From a key to its holder, without asking the controller."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from ._connections import Stream
from ._errors import Error, NotServing
from ._forks import after_fork
from ._keys import as_name, not_a_number, shard_of_key
from ._model import Route, Standby
from ._transport import Transport

_log = logging.getLogger("shardwright")
_NOWHERE = (None, 0, None, ())
_RETRY_SECONDS = 0.01
_T = TypeVar("_T")


def _unserved() -> Error:
    return Error(
        "unavailable", "nobody served the key in time; the request did not run"
    )


class Router:
    """A view of who holds each shard, from `Map.router`.

    It follows the controller in the background, and keeps answering while that is down.
    It can be a moment behind, so a holder must still take a guard. Only `call` blocks.
    """

    def __init__(self, transport: Transport, path: str) -> None:
        self.version = 0
        """The map's newest version, as far as this view knows."""
        self._transport = transport
        self._path = f"{path}/routes/watch"
        self._closed = threading.Event()
        self._lock = threading.Lock()
        # By shard: its holder, its epoch, its name and its ready standbys.
        self._shards: dict[int, tuple[str | None, int, str | None, Sequence[str]]] = {}
        self._numbers: dict[str, int] | None = None
        self._zones: dict[str, str] = {}
        self._servers: dict[str | None, tuple[str, ...]] = {}
        stream = self._open()
        if (first := stream.next()) is None:
            raise Error("unavailable", "the controller did not send the routes")
        self._apply(first)
        self._start_following(stream)
        _routers.add(self)

    @property
    def shard_count(self) -> int:
        return len(self._shards if self._numbers is None else self._numbers)

    def route(self, key: str | bytes) -> Route:
        """Where `key` is served. In a named map it is a name, and may be `not_found`."""
        with self._lock:
            if self._numbers is None:
                return self._route(shard_of_key(key, len(self._shards)))
            return self._route(self._number(as_name(key)))

    def route_shard(self, shard: int | str) -> Route:
        """Where `shard` is served, by number or name. An unused number has no holder."""
        with self._lock:
            return self._route(self._number(shard))

    def call(
        self, key: str | bytes, attempt: Callable[[Route], _T], timeout: float = 20.0
    ) -> _T:
        """Runs `attempt` with the route of `key`, until a holder takes the request.

        It tries again only after `NotServing` or `ConnectionRefusedError`, which say that
        the request did not run. After `timeout` it raises `unavailable`.
        """
        for route in self._routes(key, timeout):
            if route.holder is not None:
                with suppress(NotServing, ConnectionRefusedError):
                    return attempt(route)
            time.sleep(_RETRY_SECONDS)
        raise _unserved()

    async def call_async(
        self,
        key: str | bytes,
        attempt: Callable[[Route], Awaitable[_T]],
        timeout: float = 20.0,
    ) -> _T:
        """`call`, for asyncio."""
        for route in self._routes(key, timeout):
            if route.holder is not None:
                with suppress(NotServing, ConnectionRefusedError):
                    return await attempt(route)
            await asyncio.sleep(_RETRY_SECONDS)
        raise _unserved()

    def _routes(self, key: str | bytes, timeout: float) -> Iterator[Route]:
        deadline = time.monotonic() + timeout
        yield self.route(key)
        while time.monotonic() < deadline:
            yield self.route(key)

    def standbys(self, shard: int | str, zone: str | None = None) -> list[Standby]:
        """The shard's ready standbys, those in `zone` first. They can be behind."""
        with self._lock:
            *_, groups = self._shards.get(self._number(shard), _NOWHERE)
            found = [
                Standby(it, self._zones.get(it), self._servers.get(it, ()))
                for it in groups
            ]
        return sorted(found, key=lambda it: zone is None or it.zone != zone)

    def close(self) -> None:
        """Stops following the controller."""
        self._closed.set()
        if stream := self._stream:
            stream.interrupt()

    def __enter__(self) -> "Router":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Stream:
        stream: Stream = self._transport.call("GET", self._path, stream=True)
        return stream

    def _number(self, shard: int | str) -> int:
        if not isinstance(shard, str):
            return shard
        if self._numbers is None:
            raise not_a_number(shard)
        if (number := self._numbers.get(shard)) is None:
            raise Error("not_found", f"the map has no shard {shard[:60]!r}")
        return number

    def _route(self, shard: int) -> Route:
        holder, epoch, name, _ = self._shards.get(shard, _NOWHERE)
        return Route(shard, holder, epoch, self._servers.get(holder, ()), name)

    def _load(self, routes: dict[str, Any]) -> None:
        holders, names = routes["holders"], routes.get("names")
        standbys = routes.get("standbys") or [()] * len(holders)
        rows = zip(
            holders,
            routes["epochs"],
            names or [None] * len(holders),
            standbys,
            strict=True,
        )
        self._shards = dict(enumerate(rows))
        self._numbers = (
            None if names is None else {it: n for n, it in enumerate(names) if it}
        )
        self._servers, self._zones = {}, {}

    def _change(self, change: dict[str, Any]) -> None:
        shard, name = change["shard"], change.get("name")
        _, _, old, _ = self._shards.get(shard, _NOWHERE)
        self._shards[shard] = (
            change["holder"],
            change["epoch"],
            name,
            change.get("standbys", ()),
        )
        if self._numbers is not None:
            # An earlier change of this event may have given the old name another number.
            if old and self._numbers.get(old) == shard:
                del self._numbers[old]
            self._numbers |= {name: shard} if name else {}

    def _apply(self, event: dict[str, Any]) -> None:
        with self._lock:
            if "holders" in event:
                self._load(event)
            for change in event.get("changes", ()):
                self._change(change)
            for group in (*event.get("removed", ()), *event["servers"]):
                self._servers.pop(group, None)
                self._zones.pop(group, None)
            self._zones |= event.get("zones", {})
            self._servers |= {
                group: tuple(it) for group, it in event["servers"].items()
            }
            self.version = event["version"]

    def _start_following(self, stream: Stream | None) -> None:
        self._stream = stream
        threading.Thread(target=self._follow, name="shardwright", daemon=True).start()

    def _follow_in_child(self) -> None:
        """The stream that a forked process inherits is still its parent's."""
        self._lock, self._stream = threading.Lock(), None
        if not self._closed.is_set():
            self._closed = threading.Event()
            self._start_following(None)

    def _follow(self) -> None:
        while not self._closed.is_set():
            try:
                if stream := self._stream:
                    while (event := stream.next()) is not None:
                        self._apply(event)
                    if self._closed.wait(0.05):
                        return
                    self._transport.avoid(stream.node)
                self._stream = self._open()
            except Error as error:
                _log.warning("routing from the last known view: %s", error)
                self._closed.wait(1)
        if stream := self._stream:
            stream.interrupt()
            stream.next()


_routers = after_fork(Router._follow_in_child)
