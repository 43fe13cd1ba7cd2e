"""Holds shards for a service, and tells it on each request whether it may serve."""

import asyncio
import concurrent.futures
import inspect
import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Literal, Protocol
from urllib.parse import quote

from ._callbacks import Callbacks, in_thread
from ._client import Map, _listed
from ._driver import Driver
from ._errors import Error, NotServing
from ._gates import Gate, Guard, uptime
from ._keys import as_name, not_a_number, shard_of_key
from ._lifecycle import Lifecycle
from ._model import Order

log = logging.getLogger("shardwright")
ARRIVAL_POLL_SECONDS = 0.002
_CALLBACKS = (
    "acquire",
    "release",
    "prepare",
    "drop",
    "follow",
    "unfollow",
    "grow",
    "holdings",
    "report",
    "work_done",
)


class Service(Protocol):
    """What your service does when a shard comes or goes.

    Calls for one shard never overlap, and calls for different shards do. Any call may be
    repeated. One that raises, or outlasts its timeout, shows in the map's status and is
    tried again. A service may also have these:

    - `prepare(order)` warms up, or copies from `order.peer`, which still serves.
    - `follow(order)`, in a map with standbys, starts keeping a copy in sync with
      `order.peer`, and returns once that has caught up.
    - `unfollow(order)` stops that, and keeps the copy. It comes before any other call.
    - `drop(order)` deletes what was staged, released or followed.
    - `grow(growth)` lets the map grow. Stop all work on every shard, and divide each copy
      among `growth.children`. Each child is then acquired, with `order.parent` set.
    - `work_done()` gives a running total of work for each shard. Its rise for each second
      is the shard's load. Without it, guards are counted.
    - `holdings()`, in a durable map, gives the epoch of each shard that your data has.
    - `report()` gives up to 4 KiB of JSON, for the map's status.
    """

    def acquire(self, order: Order, /) -> object:
        """Get ready to serve `order.shard`. Guards are given out once this returns."""

    def release(self, order: Order, /) -> object:
        """Stop all work on `order.shard`. No guard for it exists any more.

        Fence your last writes with `order.held_epoch`. With no `order.peer`, the worker
        is stopping or has lost its lease, and another may be serving already.
        """


class BaseWorker:
    """What the workers for threads and for asyncio have in common."""

    def __init__(
        self,
        map: Map,
        group: str,
        service: Service,
        *,
        servers: Sequence[str] = (),
        weight: int = 1,
        zone: str | None = None,
        labels: Mapping[str, str] | None = None,
        identity: str = "",
        map_id: int = 0,
        shards: int = 0,
        step_timeout: float = 30.0,
        prepare_timeout: float = 3600.0,
        on_exit: Literal["leave", "restart"] = "leave",
        leave_timeout: float = 60.0,
    ) -> None:
        """
        `servers` are where routers should send the group's requests. In a durable map,
        `identity` names your data, `map_id` the map that it belongs to, and `shards` the
        number that it is divided into, in case the map has grown since. `on_exit` is
        how a `with` block stops the worker. If leaving is refused, or takes longer than
        `leave_timeout` seconds, the worker stops as for a restart.
        """
        for name in _CALLBACKS[:2]:
            if not callable(getattr(service, name, None)):
                raise TypeError(f"the service needs a method {name}(order)")
        if on_exit not in ("leave", "restart"):
            raise ValueError(f'on_exit must be "leave" or "restart", not {on_exit!r}')
        self.group = group
        self._map = map
        self._service = service
        self._request: dict[str, object] = {
            "servers": _listed(servers),
            "weight": weight,
            "identity": identity,
            "map_id": map_id,
        }
        self._request |= {"zone": zone} if zone else {}
        self._request |= {"labels": dict(labels)} if labels else {}
        features = [name for name in ("follow", "grow") if hasattr(service, name)]
        self._request |= {"features": features} if features else {}
        self._timeouts = (step_timeout, prepare_timeout)
        self._leave_timeout = leave_timeout if on_exit == "leave" else None
        self._gates: dict[int, Gate] = {}
        self._named: dict[str, Gate] = {}
        self._driver: Driver | None = None
        self._first_shards = shards
        self._running: tuple[Lifecycle, Future[None]] | None = None

    @property
    def _shards(self) -> int | None:
        """None in a named map."""
        return self._driver.shards if self._driver else 1

    def guard(self, shard: int | str) -> Guard:
        """Admits one request, if this worker alone holds `shard`. It does no I/O.

        Here and below, a shard of a named map may be given by its name. Raises
        `NotServing`. A hand-off waits until the guard's `with` block has ended.
        """
        if isinstance(shard, str):
            self._check_shard(shard)
            return self.guard_key(shard)
        if (gate := self._gates.get(shard)) is None:
            raise NotServing(f"this worker does not hold shard {shard!r}")
        return Guard(gate)

    def guard_key(self, key: str | bytes) -> Guard:
        """`guard`, for the shard of `key`. In a named map the key is a shard's name."""
        if (shards := self._shards) is not None:
            guard = self.guard(shard_of_key(key, shards))
            if shards == self._shards:
                return guard
            guard.__exit__()
            raise NotServing("the map has just grown")
        if (gate := self._named.get(as_name(key))) is None:
            raise NotServing(f"this worker does not hold shard {key[:60]!r}")
        return Guard(gate)

    @property
    def is_attached(self) -> bool:
        """Whether the worker is attached, with a lease that has not run out."""
        return self._driver is not None and uptime() < self._driver.lease.valid_until

    def held(self) -> dict[int | str, int]:
        """The epoch of each shard that it serves now. A named shard goes by its name."""
        gates = {**self._gates} if self._shards is not None else {**self._named}
        return {it: gate.epoch for it, gate in gates.items() if self.is_attached}

    def _guard_unless_arriving(self, key: str | bytes, deadline: float) -> Guard | None:
        shard = (
            as_name(key) if self._shards is None else shard_of_key(key, self._shards)
        )
        # Read first, because a gate opens before its shard stops arriving.
        is_arriving = self._driver is not None and shard in self._driver.arriving
        try:
            return self.guard_key(key)
        except NotServing:
            if is_arriving and uptime() < deadline:
                return None
            raise

    def report_failure(self, shard: int | str, error: object) -> None:
        """Says that the service cannot serve a shard. Call it after each failed attempt.

        The map is unhealthy until `clear_failure`, or until the shard is released. In a
        leased map, a shard that goes on failing is tried on another group. For a shard
        that the worker follows, it says that the copy is no longer ready.
        """
        lifecycle, _ = self._started()
        self._check_shard(shard)
        lifecycle.tell(lifecycle.set_failure, shard, str(error))

    def clear_failure(self, shard: int | str) -> None:
        """Says that the shard is served again."""
        lifecycle, _ = self._started()
        self._check_shard(shard)
        lifecycle.tell(lifecycle.set_failure, shard, None)

    def _check_shard(self, shard: int | str) -> None:
        if isinstance(shard, str) and self._running and self._shards is not None:
            raise not_a_number(shard)

    def _start(self, loop: asyncio.AbstractEventLoop | None) -> None:
        if self._running is not None:
            raise RuntimeError("a worker can be started only once")
        transport = self._map._transport
        path = f"{self._map._path}/groups/{quote(self.group, safe='')}"
        # This fails now for a wrong name, token or mode.
        transport.call("GET", f"{path}/orders")
        info = self._map.info()
        shards = None if info.named else self._first_shards or info.shards
        callbacks = Callbacks(self._service, loop)
        driver = Driver(callbacks, shards, *self._timeouts)
        is_durable = info.mode == "durable"
        lifecycle = Lifecycle(
            transport, path, self.group, self._request, driver, callbacks, is_durable
        )
        ended = in_thread(lifecycle.run)
        self._driver, self._gates, self._named = driver, driver.gates, driver.named
        self._running = (lifecycle, ended)
        # The controller's first answer tells whether it takes this worker's settings.
        concurrent.futures.wait([ended, lifecycle.has_asked], None, "FIRST_COMPLETED")
        if ended.done():
            ended.result()
        ended.add_done_callback(self._log_end)

    def _log_end(self, ended: Future[None]) -> None:
        if error := ended.exception():
            log.error("worker %s has stopped: %s", self.group, error)

    def _started(self) -> tuple[Lifecycle, Future[None]]:
        if self._running is None:
            raise RuntimeError("the worker has not been started")
        return self._running

    def _stop(self, *, for_restart: bool) -> None:
        lifecycle, _ = self._started()
        lifecycle.tell(lifecycle.stop, for_restart)

    def _wait(self, timeout: float | None) -> None:
        _, ended = self._started()
        if not concurrent.futures.wait([ended], timeout).done:
            raise TimeoutError(f"worker {self.group} has not stopped yet")
        ended.result()

    def _check_has_left(self) -> None:
        lifecycle, _ = self._started()
        if lifecycle.refusal:
            raise lifecycle.refusal

    def _exit(self) -> None:
        if self._leave_timeout is not None:
            self._stop(for_restart=False)
            try:
                return self._wait(self._leave_timeout)
            except TimeoutError:
                log.warning(
                    "worker %s could not hand its shards off in time", self.group
                )
        self._stop(for_restart=True)
        try:
            self._wait(None)
        except Error as error:
            # Its shards are released either way. The controller will wait out the lease.
            if not error.is_transient:
                raise


class Worker(BaseWorker):
    """One process's membership of a leased or durable map, as one group.

    The service's methods are called on threads. In a `with` block the worker starts, and
    at its end it hands its shards off. A forked process gets no guards from it.
    """

    def start(self) -> None:
        """Raises if the controller refuses it. While it must wait, it tries again."""
        for name in _CALLBACKS:
            if inspect.iscoroutinefunction(getattr(self._service, name, None)):
                raise TypeError(f"{name} is async, so use shardwright.aio.Worker")
        self._start(None)

    def wait_guard(self, key: str | bytes, timeout: float = 5.0) -> Guard:
        """`guard_key`, but it waits for a shard that is about to arrive here."""
        deadline = uptime() + timeout
        while (guard := self._guard_unless_arriving(key, deadline)) is None:
            time.sleep(ARRIVAL_POLL_SECONDS)
        return guard

    def leave(self, timeout: float | None = None) -> None:
        """Leaves the map, and returns once every shard has been handed off."""
        self._stop(for_restart=False)
        self._wait(timeout)
        self._check_has_left()

    def restart(self) -> None:
        """Releases every shard, and keeps the assignment for a successor of this name."""
        self._stop(for_restart=True)
        self._wait(None)

    def stopped(self, timeout: float | None = None) -> None:
        """Waits until the worker stops, as when an operator makes its group leave.

        Raises the error that it could not go on from, or `TimeoutError`.
        """
        self._wait(timeout)

    def __enter__(self) -> "Worker":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit()
