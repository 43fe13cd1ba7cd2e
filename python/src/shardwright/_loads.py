"""Turns running totals of work into the rates that a worker reports as loads."""

import asyncio
import logging
import time

from ._driver import Driver, StepFailed

_log = logging.getLogger("shardwright")
_MAX_LOAD = 2**32 - 1


class Meter:
    def __init__(self, driver: Driver, renewal_wanted: asyncio.Event) -> None:
        self._driver = driver
        self._renewal_wanted = renewal_wanted
        self._interval = 0.0
        self._is_wanted = asyncio.Event()
        self._loads: dict[str, int] = {}

    def set_interval(self, seconds: float) -> None:
        """How often the controller wants loads. 0 if it takes none."""
        self._interval = seconds
        if seconds:
            self._is_wanted.set()

    def take(self) -> dict[str, int]:
        """The loads that have not been sent yet, by name or else by number."""
        loads, self._loads = self._loads, {}
        return loads

    async def run(self, renewal_interval: float) -> None:
        """Apart from the renewals, so that a slow `work_done` cannot cost the lease."""
        await self._is_wanted.wait()
        before: dict[tuple[str, int], float] = {}
        read_at = time.monotonic()
        while True:
            try:
                totals = await self._totals()
            except (
                StepFailed,
                AttributeError,
                TypeError,
                ValueError,
                OverflowError,
            ) as error:
                _log.warning("the service gave no totals of work: %s", error)
                totals = {}
            elapsed = time.monotonic() - read_at
            read_at += elapsed
            # A shard that is new here keeps its last load for now.
            self._loads = {
                key[0]: min(round((total - before[key]) / elapsed), _MAX_LOAD)
                for key, total in totals.items()
                if key in before and total >= before[key]
            }
            before = totals
            if self._loads and self._interval < renewal_interval:
                self._renewal_wanted.set()
            due = read_at + (self._interval or renewal_interval)
            await asyncio.sleep(due - time.monotonic())

    async def _totals(self) -> dict[tuple[str, int], float]:
        """By the shard's name or number, and its epoch."""
        own = await self._driver.call("work_done")
        totals = {}
        for shard, gate in self._driver.gates.items():
            name = self._driver.held[shard].name
            total = gate.requests if own is None else own.get(shard, own.get(name))
            if total is not None:
                # A total that is not a finite number raises here.
                totals[name or str(shard), gate.epoch] = round(total * 1000) / 1000
        return totals
