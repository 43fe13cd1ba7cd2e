"""A client, a router and a worker for the Shardwright shard controller.

This module is for threads. `shardwright.aio` has the same for asyncio.
"""

from ._client import Client, Map, Watch
from ._errors import Error, NotServing
from ._gates import Guard
from ._keys import shard_of_key
from ._model import (
    Config,
    Event,
    Failing,
    Group,
    GroupStatus,
    Growth,
    MapInfo,
    Move,
    Order,
    Outcome,
    Permit,
    Route,
    Rule,
    Standby,
    Status,
)
from ._router import Router
from ._worker import Service, Worker

__all__ = [
    "Client",
    "Config",
    "Error",
    "Event",
    "Failing",
    "Group",
    "GroupStatus",
    "Growth",
    "Guard",
    "Map",
    "MapInfo",
    "Move",
    "NotServing",
    "Order",
    "Outcome",
    "Permit",
    "Route",
    "Router",
    "Rule",
    "Service",
    "Standby",
    "Status",
    "Watch",
    "Worker",
    "shard_of_key",
]
