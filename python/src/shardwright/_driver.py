"""Carries out orders: calls the service, and opens and closes the shards' gates.

A gate opens only after `acquire` has succeeded. In a hand-off it closes, and the
requests that it admitted finish, before `release` is called.
"""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ._callbacks import Callbacks
from ._gates import Gate, Lease
from ._model import Growth, Order

_log = logging.getLogger("shardwright")
_DRAIN_POLL_SECONDS = 0.002
# Prepares and follows may take hours, so they have as many again of their own.
_MAX_CALLS = 64
_STILL_RUNNING = "an earlier call has still not returned"


class StepFailed(Exception):
    pass


def _id(order: Order) -> int | str:
    return order.name or order.shard


class Driver:
    """It outlives each incarnation, because a callback or a guard may."""

    def __init__(
        self,
        callbacks: Callbacks,
        shards: int | None,
        step_timeout: float,
        prepare_timeout: float,
    ) -> None:
        self.shards = shards
        """How many shards the gates go by. None in a named map."""
        self.gates: dict[int, Gate] = {}
        """The open ones. Any thread may read this."""
        self.named: dict[str, Gate] = {}
        """The same, by name, in a named map."""
        self.followed: dict[int, Order] = {}
        """The order of each shard that the service may be following."""
        self.held: dict[int, Order] = {}
        """The acquire order of each shard that the service may be working on."""
        self.failing: dict[int, tuple[str, int]] = {}
        """By shard: the latest error that the service reported, and how many so far."""
        self.arriving: set[int | str] = set()
        """The shards that are prepared or being acquired, by name if they have one."""
        self.lease = Lease()
        self._callbacks = callbacks
        self._step_timeout = step_timeout
        self._prepare_timeout = prepare_timeout
        self._closed: dict[int, list[Gate]] = {}
        self._running: dict[int | str, asyncio.Future[Any]] = {}
        self._turns = {key: asyncio.Semaphore(_MAX_CALLS) for key in (True, False)}
        self._growing = asyncio.Lock()
        self._late: set[asyncio.Task[None]] = set()

    async def perform(self, order: Order) -> None:
        """Raises `StepFailed`."""
        async with self._growing:
            if self.shards and order.shards and order.shards > self.shards:
                await self._grow(Growth(self.shards, order.shards))
        await self._unfollow(order.shard)
        is_acquiring = order.step == "acquire"
        (self.arriving.add if is_acquiring else self.arriving.discard)(_id(order))
        if order.step == "follow":
            self.followed[order.shard] = order
            await self.call("follow", order)
        elif order.step == "acquire":
            if self.held.get(order.shard) != order:
                self.failing.pop(order.shard, None)
            self.held[order.shard] = order
            await self.call("acquire", order)
            self.resume(order)
        elif order.step == "release":
            held = self.held.get(order.shard)
            self._close(order.shard)
            await self._drain(order.shard)
            held_epoch = order.held_epoch or (held.epoch if held else None)
            await self.call("release", replace(order, held_epoch=held_epoch))
            self.held.pop(order.shard, None)
            self.failing.pop(order.shard, None)
        elif order.step in ("prepare", "drop"):
            await self.call(order.step, order)
            if order.step == "prepare":
                self.arriving.add(_id(order))
        else:
            raise StepFailed("this worker is too old to know the step; upgrade it")

    async def _unfollow(self, shard: int) -> None:
        if followed := self.followed.get(shard):
            await self.call("unfollow", followed)
            del self.followed[shard]
            self.failing.pop(shard, None)

    async def _grow(self, growth: Growth) -> None:
        """Stops serving every parent, and has the service divide them.

        It must come before any order for a child, because the controller takes that
        order's acknowledgement to mean so.
        """
        for shard in list(self.followed):
            await self._unfollow(shard)
        if any(isinstance(key, int) for key in self._running):
            raise StepFailed("a call for a parent has still not returned")
        self.arriving.update(self.held)
        for shard in self.held:
            self._close(shard)
        for shard in list(self._closed):
            await self._drain(shard)
        await self.call("grow", growth)
        self.held.clear()
        self.failing.clear()
        parents = [it for it in self.arriving if isinstance(it, int)]
        self.arriving.update(it for parent in parents for it in growth.children(parent))
        self.shards = growth.after
        self.arriving = {it for parent in parents for it in growth.children(parent)}

    def number_of(self, shard: int | str) -> int | None:
        """The number of a shard. A name is known only while it is held or followed."""
        if not isinstance(shard, str):
            return shard
        if gate := self.named.get(shard):
            return gate.shard
        orders = (*self.held.values(), *self.followed.values())
        return next((it.shard for it in orders if it.name == shard), None)

    def epoch_of(self, shard: int) -> int:
        """The epoch at which the shard is held or followed, or else 0."""
        order = self.held.get(shard) or self.followed.get(shard)
        return order.epoch if order else 0

    def resume(self, order: Order) -> None:
        """Opens the gate of a shard that the service is ready to serve."""
        self._close(order.shard)
        self.held[order.shard] = order
        gate = self.gates[order.shard] = Gate(order.shard, order.epoch, self.lease)
        if order.name:
            self.named[order.name] = gate
        self.arriving.discard(_id(order))

    async def release_all(self) -> bool:
        """Ends an incarnation. Tells whether the service certainly serves nothing."""
        self.lease.valid_until = 0
        self.lease = Lease()
        for shard in self.held:
            self._close(shard)
        held, self.held = self.held, {}
        followed, self.followed = self.followed, {}
        self.failing.clear()
        self.arriving.clear()

        async def unfollow(order: Order) -> bool:
            with suppress(StepFailed):
                await self._undo("unfollow", order)
            return True

        async def release(order: Order) -> bool:
            last = Order(order.group, order.shard, order.epoch, "release")
            last = replace(last, held_epoch=order.epoch, name=order.name)
            has_succeeded = True
            for step in (self._drain(order.shard), self._undo("release", last)):
                try:
                    await step
                except StepFailed as error:
                    _log.error("shard %d was not released: %s", order.shard, error)
                    has_succeeded = False
            return has_succeeded

        steps = (*map(release, held.values()), *map(unfollow, followed.values()))
        return all(await asyncio.gather(*steps))

    async def _undo(self, name: str, order: Order) -> None:
        """A shard's last call. If an earlier one hangs, it is made once that returns."""
        earlier = self._running.get(order.shard)
        if earlier is None or await _ends(earlier, self._step_timeout):
            await self.call(name, order)
            return

        async def later() -> None:
            await asyncio.wait([earlier])
            # By then a durable group may have resumed the shard.
            if order.shard not in self.gates:
                with suppress(StepFailed):
                    await self.call(name, order)

        self._late.add(task := asyncio.create_task(later()))
        task.add_done_callback(self._late.discard)
        raise StepFailed(_STILL_RUNNING)

    async def call(self, name: str, order: Order | Growth | None = None) -> Any:
        """Runs a callback, if the service has it. Calls for one shard never overlap."""
        if not self._callbacks.has(name):
            return None
        key = order.shard if isinstance(order, Order) else name
        is_prepare = name in ("prepare", "follow")
        limit = self._prepare_timeout if is_prepare else self._step_timeout
        # One that has timed out, or was cancelled, may not have ended yet.
        while (earlier := self._running.get(key)) and not earlier.done():
            if not await _ends(earlier, limit):
                raise StepFailed(_STILL_RUNNING)
        async with self._turns[is_prepare]:
            try:
                result, cancel = self._callbacks.start(name, *filter(None, [order]))
            except RuntimeError as error:
                raise StepFailed(f"it could not be called: {error}") from error
            running = self._running[key] = asyncio.wrap_future(result)
            running.add_done_callback(lambda _: self._forget(key, running))
            try:
                if not await _ends(running, limit):
                    raise StepFailed(f"it took more than {limit:g} s")
            finally:
                if not running.done():
                    # The service's loop may have closed.
                    with suppress(RuntimeError):
                        cancel()
        if raised := running.exception():
            _log.warning("%s failed", name, exc_info=raised)
            raise StepFailed(f"{type(raised).__name__}: {raised}")
        return running.result()

    def _forget(self, key: int | str, ended: asyncio.Future[Any]) -> None:
        ended.exception()
        if self._running.get(key) is ended:
            del self._running[key]

    def _close(self, shard: int) -> None:
        if gate := self.gates.pop(shard, None):
            gate.is_open = False
            name = self.held[shard].name or ""
            if self.named.get(name) is gate:
                del self.named[name]
            self._closed.setdefault(shard, []).append(gate)

    async def _drain(self, shard: int) -> None:
        """Waits for the shard's guards, those of its earlier epochs too."""
        deadline = asyncio.get_running_loop().time() + self._step_timeout
        while any(gate.guards for gate in self._closed.get(shard, ())):
            if asyncio.get_running_loop().time() >= deadline:
                raise StepFailed(
                    f"a guard was still held after {self._step_timeout:g} s"
                )
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        self._closed.pop(shard, None)


async def _ends(future: asyncio.Future[Any], timeout: float) -> bool:
    done, _ = await asyncio.wait([future], timeout=timeout)
    return bool(done)
