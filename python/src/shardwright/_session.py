"""The worker's side of the protocol for one incarnation: one attachment to its group.

It renews the lease, fetches orders, and acknowledges them. Each shard has at most one
order running. A newer order cancels a prepare or a follow, and waits for any other step.
"""

import asyncio
import json
import logging
import math
import random
from collections.abc import Awaitable, Callable
from itertools import islice
from typing import Any

from ._callbacks import Callbacks, in_thread
from ._driver import Driver, StepFailed
from ._errors import Error
from ._gates import uptime
from ._loads import Meter
from ._model import Order, parse
from ._transport import Transport

_log = logging.getLogger("shardwright")
_ORDERS_WAIT_SECONDS = 30
_MAX_ACKS = 10_000
_MAX_FAILING = 1000
_MAX_ERROR_CHARS = 500


async def call(transport: Transport, *args: Any, **kwargs: Any) -> Any:
    return await asyncio.wrap_future(in_thread(transport.call, *args, **kwargs))


async def wait(event: asyncio.Event, timeout: float) -> None:
    waiting = asyncio.ensure_future(event.wait())
    try:
        await asyncio.wait([waiting], timeout=max(timeout, 0))
    finally:
        waiting.cancel()


async def first_of(*works: Awaitable[Any]) -> Any:
    """The result of whichever ends first. The others are cancelled."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Session:
    def __init__(
        self,
        transport: Transport,
        path: str,
        attachment: dict[str, Any],
        driver: Driver,
        callbacks: Callbacks,
    ) -> None:
        self.incarnation: int = attachment["incarnation"]
        self.is_leased: bool = attachment["map"]["mode"] == "leased"
        self.place = "joined"
        self.place_changed = asyncio.Event()
        self.renewal_wanted = asyncio.Event()
        self._transport = transport
        self._path = path
        self._lease_seconds: float = attachment["lease_ms"] / 1000
        self._driver = driver
        self._callbacks = callbacks
        self._acks: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        # The task for each shard's latest order, and what tells it that it is replaced.
        self._runners: dict[int, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._shards: int = attachment["map"]["shards"]
        self._report: object = None
        self._meter = Meter(driver, self.renewal_wanted)

    def renewed(self, sent: float, keep_serving: bool) -> None:
        """The clock rule. The spare tenth covers clocks that run at different rates."""
        is_timed = self.is_leased and not keep_serving
        until = sent + 0.9 * self._lease_seconds if is_timed else math.inf
        self._driver.lease.valid_until = until

    async def run(self, first: list[Order]) -> None:
        """Follows the protocol until it raises, as it does when the lease is lost."""
        try:
            for order in first:
                self._start(order)
            await first_of(
                self._keep_renewing(),
                self._keep_taking_orders(),
                self._keep_acknowledging(),
                self._keep_reporting(),
                self._meter.run(self._lease_seconds / 5),
                self._until_lapse(),
            )
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def detach(self, mode: str) -> str:
        return str((await self._post("detach", {"mode": mode}))["place"])

    async def persist(self, attempt: Callable[[], Awaitable[Any]]) -> Any:
        """Tries until it succeeds, or fails for a reason that will not pass."""
        while True:
            try:
                return await attempt()
            except Error as error:
                if not self._transport.may_pass(error):
                    raise
                pause = 0.05 if error.is_transient else min(self._lease_seconds / 5, 1)
                await asyncio.sleep(pause * random.uniform(0.5, 1))

    async def _post(self, route: str, body: dict[str, Any], **options: Any) -> Any:
        body = {"incarnation": self.incarnation, **body}
        path = f"{self._path}/{route}"
        return await call(self._transport, "POST", path, body, **options)

    async def _until_lapse(self) -> None:
        # The loop's own clock stops while the machine is suspended.
        while (left := self._driver.lease.valid_until - uptime()) > 0:
            await asyncio.sleep(min(left, 0.5))
        raise Error("lease_lost", "its lease ran out before the controller renewed it")

    async def _keep_renewing(self) -> None:
        interval = self._lease_seconds / 5
        limit = min(max(interval, 0.25), 1)
        was_dropped = False

        async def renew() -> tuple[float, Any]:
            await self._callbacks.until_responsive()
            self.renewal_wanted.clear()
            body = {"report": self._report, "failing": self._failing()}
            if loads := self._meter.take():
                body["loads"] = loads
            sent = uptime()
            options = {"attempt_timeout": limit, "timeout": limit * 3}
            return sent, await self._post("renew", body, **options)

        while True:
            sent, reply = await self.persist(renew)
            self.renewed(sent, reply.get("keep_serving", False))
            self._meter.set_interval(reply.get("load_interval_ms", 0) / 1000)
            if reply.get("report_dropped") and not was_dropped:
                was_dropped = True
                _log.warning(
                    "the controller drops the report, which may be up to 4 KiB"
                )
            await wait(self.renewal_wanted, sent + interval - uptime())

    def _failing(self) -> list[dict[str, Any]]:
        failing = (
            {"shard": shard, "epoch": epoch, "error": error, "attempts": n}
            for shard, (error, n) in self._driver.failing.items()
            if (epoch := self._driver.epoch_of(shard))
        )
        return list(islice(failing, _MAX_FAILING))

    async def _keep_reporting(self) -> None:
        """Apart from the renewals, so that a slow `report` cannot cost the lease."""
        while True:
            try:
                report = await self._driver.call("report")
                self._report = json.loads(json.dumps(report, allow_nan=False))
            except (StepFailed, TypeError, ValueError) as error:
                _log.warning("the service gave no report: %s", error)
            await asyncio.sleep(self._lease_seconds / 5)

    async def _keep_acknowledging(self) -> None:
        body: dict[str, Any] = {}
        while True:
            acks = [await self._acks.get()]
            while len(acks) < _MAX_ACKS and not self._acks.empty():
                acks.append(self._acks.get_nowait())
            body["acks"] = acks
            await self.persist(lambda: self._post("ack", body))

    async def _keep_taking_orders(self) -> None:
        query = {
            "incarnation": self.incarnation,
            "wait_ms": _ORDERS_WAIT_SECONDS * 1000,
        }
        limit = _ORDERS_WAIT_SECONDS + 3
        path = f"{self._path}/orders"

        async def poll() -> Any:
            known = {**query, "place": self.place}
            options = {"query": known, "attempt_timeout": limit, "timeout": limit}
            return await call(self._transport, "GET", path, **options)

        while True:
            reply = await self.persist(poll)
            query["cursor"] = reply["cursor"]
            for order in reply["orders"]:
                if order.get("shards", 0) > self._shards:
                    self._shards = order["shards"]
                    await self._end_runners()
                self._start(parse(Order, order))
            if reply["place"] != self.place:
                self.place = reply["place"]
                self.place_changed.set()

    async def _end_runners(self) -> None:
        """The map has grown, so every order so far is for a parent."""
        runners, self._runners = self._runners, {}
        for _, is_replaced in runners.values():
            is_replaced.set()
        await asyncio.gather(*(task for task, _ in runners.values()))

    def _start(self, order: Order) -> None:
        earlier, is_replaced = self._runners.get(order.shard, (None, asyncio.Event()))
        is_replaced.set()
        is_replaced = asyncio.Event()
        task = asyncio.create_task(self._carry_out(order, earlier, is_replaced))
        self._runners[order.shard] = (task, is_replaced)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _carry_out(
        self,
        order: Order,
        earlier: asyncio.Task[None] | None,
        is_replaced: asyncio.Event,
    ) -> None:
        if earlier is not None and not earlier.done():
            await asyncio.wait([earlier])
        ack = {"shard": order.shard, "epoch": order.epoch, "step": order.step}
        ack |= {"shards": order.shards} if order.shards else {}
        pause = 0.1
        while not is_replaced.is_set():
            try:
                if order.step in ("prepare", "follow") and self._callbacks.has(
                    order.step
                ):
                    await first_of(self._driver.perform(order), is_replaced.wait())
                    if is_replaced.is_set():
                        return
                else:
                    await self._driver.perform(order)
                return self._acks.put_nowait(ack)
            except StepFailed as failure:
                self._acks.put_nowait({**ack, "error": describe(failure)})
            # The controller cancels the hand-off after any other failed step.
            if order.step not in ("acquire", "drop", "follow"):
                return
            await wait(is_replaced, pause * random.uniform(0.5, 1))
            pause = min(pause * 2, 10)


def describe(error: object) -> str:
    """An error as text that JSON can carry, however it came about."""
    return str(error)[:_MAX_ERROR_CHARS].encode(errors="replace").decode()
