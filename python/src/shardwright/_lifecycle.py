"""The worker's main loop: attach, serve, and after a lost lease, attach again.

It runs on a thread of its own, so that a busy service does not delay its renewals.
"""

import asyncio
import logging
import random
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from ._callbacks import Callbacks
from ._driver import Driver, StepFailed
from ._errors import Error
from ._gates import uptime
from ._model import Order, parse
from ._session import Session, call, describe, first_of
from ._transport import Transport

_log = logging.getLogger("shardwright")
_LAST_DETACH_SECONDS = 1.0


class Lifecycle:
    """Only `run`, `tell`, `has_asked` and `refusal` are for use outside its loop."""

    def __init__(
        self,
        transport: Transport,
        path: str,
        group: str,
        request: dict[str, Any],
        driver: Driver,
        callbacks: Callbacks,
        is_durable: bool,
    ) -> None:
        self.refusal: Error | None = None
        """Why it has stopped without leaving."""
        self.has_asked: Future[None] = Future()
        """Done once an attempt to attach has succeeded, or is to be repeated."""
        self._loop = asyncio.new_event_loop()
        self._transport = transport
        self._path = path
        self._group = group
        self._request = request
        self._driver = driver
        self._callbacks = callbacks
        self._session: Session | None = None
        # By the number and the epoch of each shard that the last incarnation held.
        self._names: dict[tuple[int, int], str] = {}
        # One that serves nothing, and that the controller may still count as alive.
        self._ended: Session | None = None
        self._must_stop = asyncio.Event()
        self._must_restart = asyncio.Event()
        # A durable group must attach to hand its data off.
        self._stops_unattached = self._must_restart if is_durable else self._must_stop

    def run(self) -> None:
        """Returns, or raises, once the worker has stopped."""
        try:
            self._loop.run_until_complete(self._attach_and_serve())
        finally:
            self._driver.lease.valid_until = 0
            self._loop.close()

    def tell(self, method: Callable[..., None], *args: object) -> None:
        """Calls one of the methods below on the loop, unless the worker has stopped."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(method, *args)

    def stop(self, for_restart: bool) -> None:
        self._must_stop.set()
        if for_restart:
            self._must_restart.set()

    def set_failure(self, given: int | str, error: object | None) -> None:
        if (shard := self._driver.number_of(given)) is None:
            return
        _, attempts = self._driver.failing.pop(shard, ("", 0))
        if error is not None and self._driver.epoch_of(shard):
            self._driver.failing[shard] = (describe(error), min(attempts + 1, 2**31))
        if self._session and (error is None) != (attempts == 0):
            self._session.renewal_wanted.set()

    async def _attach_and_serve(self) -> None:
        while attached := await first_of(self._until_stop(), self._attach()):
            sent, reply, holdings = attached
            if reply["incarnation"] == 0:
                return
            self._check_size(reply["map"])
            self._request["resume"] = True
            if reply["map"]["mode"] == "durable":
                self._request["map_id"] = reply["map"]["id"]
            session = self._session = Session(
                self._transport, self._path, reply, self._driver, self._callbacks
            )
            session.renewed(sent, reply["map"].get("keep_serving", False))
            try:
                end = await self._serve(session, self._resume(reply, holdings))
            finally:
                held = self._driver.held.values()
                self._names = {(it.shard, it.epoch): it.name for it in held if it.name}
                self._claim({it.shard: it.epoch for it in held})
                is_released = await self._driver.release_all()
            if end == "left":
                # The incarnation has usually ended with the last detach already.
                with suppress(Error):
                    await session.detach("leave")
                return
            self._ended = session if is_released else None
            if end == "restart" and not is_released:
                problem = "a shard could not be released, so the lease must run out"
                raise Error("conflict", problem)
            if end == "restart":
                return await self._end_last_session()
        with suppress(Error):
            await first_of(
                self._end_last_session(), asyncio.sleep(_LAST_DETACH_SECONDS)
            )

    def _claim(self, holdings: dict[int, int]) -> None:
        self._request["holdings"] = [
            {"shard": shard, "epoch": epoch, "name": self._names[shard, epoch]}
            if (shard, epoch) in self._names
            else {"shard": shard, "epoch": epoch}
            for shard, epoch in holdings.items()
        ]

    def _check_size(self, map: dict[str, Any]) -> None:
        ours, theirs = self._driver.shards, None if map.get("named") else map["shards"]
        if ours and theirs and self._callbacks.has("grow"):
            # After a restore it may be smaller. If it is larger, an order will say so.
            self._driver.shards = min(ours, theirs)
        elif ours != theirs:
            raise Error("conflict", "the map now has another number of shards")

    async def _until_stop(self) -> None:
        await self._stops_unattached.wait()

    def _resume(self, reply: Any, holdings: dict[int, int] | None) -> list[Order]:
        """Takes up a durable group's shards. Gives those that must be acquired."""
        shards = reply["map"]["shards"] if reply["map"].get("grown_from") else None
        known = {"group": self._group, "step": "acquire", "shards": shards}
        orders = [parse(Order, it | known) for it in reply["holdings"]]
        if holdings is None or shards not in (None, self._driver.shards):
            return orders
        # A shard that the service's data lacks stays closed, or it would be served stale.
        for order in orders:
            if holdings.get(order.shard) == order.epoch:
                self._driver.resume(order)
        return []

    async def _serve(self, session: Session, first: list[Order]) -> str:
        """Gives "restart", "left" or "lapsed"."""

        async def until_restart() -> str:
            await self._must_restart.wait()
            return "restart"

        try:
            works = (until_restart(), self._until_left(session), session.run(first))
            return str(await first_of(*works))
        except Error as error:
            if error.code != "lease_lost":
                raise
            # A worker that has handed everything off loses its lease by leaving.
            if self._driver.held or not self._must_stop.is_set():
                _log.warning(
                    "worker %s lost its shards: %s", self._group, error.message
                )
            else:
                self._stops_unattached = self._must_stop
            return "lapsed"

    async def _until_left(self, session: Session) -> str:
        # A durable group that is not in the config is a spare, and stays.
        while not self._must_stop.is_set():
            if session.is_leased and session.place == "left":
                return "left"
            session.place_changed.clear()
            await first_of(self._must_stop.wait(), session.place_changed.wait())
        while True:
            session.place_changed.clear()
            try:
                if await session.persist(lambda: session.detach("leave")) == "left":
                    return "left"
            except Error as error:
                # The last group of a durable map has nobody to hand its data to.
                if error.code != "conflict":
                    raise
                _log.warning("worker %s stops without leaving: %s", self._group, error)
                self.refusal = error
                return "restart"
            await session.place_changed.wait()

    async def _end_last_session(self) -> None:
        """Keeps the group's assignment, and spares its successor the wait for a lease."""
        try:
            if self._ended:
                await self._ended.detach("restart")
        except Error as error:
            if error.code != "lease_lost":
                raise
        self._ended = None

    async def _attach(self) -> tuple[float, Any, dict[int, int] | None]:
        last_logged = ""
        while True:
            try:
                await self._end_last_session()
                await self._callbacks.until_responsive()
                holdings = await self._driver.call("holdings")
                if holdings is not None:
                    self._claim(holdings)
                if self._callbacks.has("grow"):
                    self._request["shards"] = self._driver.shards or 0
                sent = uptime()
                request = ("POST", f"{self._path}/attach", self._request)
                reply = await call(self._transport, *request, exactly_once=True)
                self._note_asked()
                return sent, reply, holdings
            except StepFailed as failure:
                problem = f"holdings failed: {failure}"
            except Error as error:
                # A conflict is another process of this name, whose lease has yet to end.
                if error.code != "conflict" and not self._transport.may_pass(error):
                    raise
                problem = error.message
            if problem != last_logged:
                _log.warning("worker %s is waiting to attach: %s", self._group, problem)
            last_logged = problem
            self._note_asked()
            await asyncio.sleep(random.uniform(0.1, 0.2))

    def _note_asked(self) -> None:
        if not self.has_asked.done():
            self.has_asked.set_result(None)
