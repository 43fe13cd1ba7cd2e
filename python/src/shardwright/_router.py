"""From a key to its holder, without asking the controller."""

import logging
import threading
from typing import Any

from ._connections import Stream
from ._errors import Error
from ._keys import shard_of_key
from ._model import Route
from ._transport import Transport

_log = logging.getLogger("shardwright")


class Router:
    """A view of who holds each shard, from `Map.router`.

    It follows the controller in the background, and keeps answering while that is down.
    It can be a moment behind, so a holder must still take a guard. No method blocks.
    """

    def __init__(self, transport: Transport, path: str) -> None:
        self.version = 0
        """The map's newest version, as far as this view knows."""
        self._transport = transport
        self._path = f"{path}/routes/watch"
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._shards: list[tuple[str | None, int]] = []
        self._servers: dict[str | None, tuple[str, ...]] = {}
        self._stream = self._open()
        if (first := self._stream.next()) is None:
            raise Error("unavailable", "the controller did not send the routes")
        self._apply(first)
        threading.Thread(target=self._follow, name="shardwright", daemon=True).start()

    @property
    def shard_count(self) -> int:
        return len(self._shards)

    def route(self, key: str | bytes) -> Route:
        """Where `key` is served."""
        return self.route_shard(shard_of_key(key, len(self._shards)))

    def route_shard(self, shard: int) -> Route:
        """Where `shard` is served. A shard that does not exist has no holder."""
        with self._lock:
            exists = 0 <= shard < len(self._shards)
            holder, epoch = self._shards[shard] if exists else (None, 0)
            return Route(shard, holder, epoch, self._servers.get(holder, ()))

    def close(self) -> None:
        """Stops following the controller."""
        self._closed.set()
        self._stream.interrupt()

    def __enter__(self) -> "Router":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Stream:
        stream: Stream = self._transport.call("GET", self._path, stream=True)
        return stream

    def _apply(self, event: dict[str, Any]) -> None:
        with self._lock:
            if "holders" in event:
                self._shards = list(zip(event["holders"], event["epochs"], strict=True))
                self._servers = {}
            for change in event.get("changes", ()):
                self._shards[change["shard"]] = (change["holder"], change["epoch"])
            for group in event.get("removed", ()):
                self._servers.pop(group, None)
            self._servers |= {
                group: tuple(it) for group, it in event["servers"].items()
            }
            self.version = event["version"]

    def _follow(self) -> None:
        while not self._closed.is_set():
            try:
                while (event := self._stream.next()) is not None:
                    self._apply(event)
                if self._closed.wait(0.05):
                    return
                self._transport.avoid(self._stream.node)
                self._stream = self._open()
            except Error as error:
                _log.warning("routing from the last known view: %s", error)
                self._closed.wait(1)
        self._stream.interrupt()
        self._stream.next()
