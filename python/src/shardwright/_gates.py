"""Decides whether a request may be served, with one clock reading and no lock.

A shard has a gate for as long as the worker holds it at one epoch. The gate counts the
guards that it has given out, so that a release can wait for them.
"""

import sys
import time
from functools import partial

from ._errors import NotServing
from ._forks import after_fork

# A clock that keeps counting while the machine is suspended.
if sys.platform == "linux":
    uptime = partial(time.clock_gettime, time.CLOCK_BOOTTIME)
elif sys.platform == "win32":
    uptime = time.monotonic
else:
    uptime = partial(time.clock_gettime, time.CLOCK_MONOTONIC)


class Lease:
    """One incarnation's right to serve."""

    __slots__ = ("__weakref__", "valid_until")

    def __init__(self) -> None:
        self.valid_until = 0.0
        _leases.add(self)


def _end(lease: Lease) -> None:
    """A forked process has no thread to close its gates when a shard is handed off."""
    lease.valid_until = 0.0


_leases = after_fork(_end)


class Gate:
    __slots__ = ("epoch", "guards", "is_open", "lease", "requests", "shard")

    def __init__(self, shard: int, epoch: int, lease: Lease) -> None:
        self.shard = shard
        self.epoch = epoch
        self.lease = lease
        self.is_open = True
        # The shard's load. Two threads may now and then count as one.
        self.requests = 0
        # An item for each guard. Unlike `+= 1`, appending and popping are atomic.
        self.guards: list[None] = []


class Guard:
    """Permission to do one request's work on a shard. Use it in a `with` statement.

    It shows that this worker alone held the shard when the guard was made. A process can
    be paused for longer than its lease at any point after that. So pass `epoch` to
    whatever you write to, and have that refuse an epoch below the highest it has seen.
    """

    __slots__ = ("_gate", "epoch", "shard")

    def __init__(self, gate: Gate) -> None:
        self.shard = gate.shard
        self.epoch = gate.epoch
        """The fencing token. Every later holder of the shard has a higher one."""
        # Counted before the gate is checked. Then either whoever closes the gate sees
        # this guard and waits for it, or this sees the closed gate.
        gate.guards.append(None)
        gate.requests += 1
        self._gate: Gate | None = gate
        if uptime() >= gate.lease.valid_until:
            self.__exit__()
            raise NotServing("this worker's lease has lapsed")
        if not gate.is_open:
            self.__exit__()
            raise NotServing(f"this worker is handing shard {gate.shard} off")

    def __enter__(self) -> "Guard":
        if self._gate is None:
            raise NotServing("a guard can be used only once")
        return self

    def __exit__(self, *_: object) -> None:
        if (gate := self._gate) is not None:
            self._gate = None
            gate.guards.pop()

    __del__ = __exit__

    async def __aenter__(self) -> "Guard":
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()
