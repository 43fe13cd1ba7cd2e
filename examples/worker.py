"""A worker that needs only HTTP, and whose writes to SQLite are fenced by epoch.

    shardwright map create ticks --shards 8 --mode leased
    python3 examples/worker.py a ticks.db
    python3 examples/worker.py b ticks.db

Each worker adds a row for each of its shards, a few times a second. SIGTERM or Ctrl-C
hands its shards off. docs/worker-protocol.md explains every call. A real service in
Python would use the package instead, as examples/service.py does.
"""

import json
import os
import signal
import sqlite3
import sys
import threading
import time
import urllib.error
import urllib.request
import uuid
from typing import Any

ENDPOINTS = os.environ.get("SHARDWRIGHT_ENDPOINTS", "127.0.0.1:7400").split(",")
TRANSIENT = ("conflict", "overloaded", "unavailable", "unknown")
SCHEMA = """
    CREATE TABLE IF NOT EXISTS fences (shard INTEGER PRIMARY KEY, epoch INTEGER);
    CREATE TABLE IF NOT EXISTS ticks (shard INTEGER, epoch INTEGER, worker TEXT);
"""


class TryAgain(Exception):
    """The controller could not be reached, or another process still has our name."""


class LeaseLost(Exception):
    """This incarnation is over."""


def now() -> float:
    """Seconds on a clock that keeps counting while the machine is suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Worker:
    def __init__(self, group: str, database: str) -> None:
        self.group = group
        self.database = sqlite3.connect(database, timeout=60)
        self.database.executescript(SCHEMA)
        self.held: dict[int, int] = {}  # Shard to epoch.
        self.stopping = threading.Event()

    def call(self, path: str, body: object = None, key: str = "") -> Any:
        url = f"http://{ENDPOINTS[0]}/v1/maps/ticks/groups/{self.group}/{path}"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url, data, {"Idempotency-Key": key})
        error = {"code": "unavailable"}
        try:
            with urllib.request.urlopen(request, timeout=2) as response:
                return json.load(response)
        except urllib.error.HTTPError as refusal:
            error = json.load(refusal)["error"]
            if error["code"] == "lease_lost":
                raise LeaseLost from refusal
            if error["code"] not in TRANSIENT:
                sys.exit(error["message"])
        except OSError:
            pass
        ENDPOINTS.append(ENDPOINTS.pop(0))
        time.sleep(0.1)
        raise TryAgain(error["code"])

    def write(self, shard: int, epoch: int) -> None:
        """The fence. However long we were paused, a later holder's epoch shuts us out."""
        with self.database:
            fence = self.database.execute(
                "INSERT INTO fences VALUES (?, ?) ON CONFLICT (shard) "
                "DO UPDATE SET epoch = excluded.epoch WHERE epoch <= excluded.epoch",
                (shard, epoch),
            )
            if fence.rowcount == 1:
                row = (shard, epoch, self.group)
                self.database.execute("INSERT INTO ticks VALUES (?, ?, ?)", row)

    def obey(self, incarnation: int) -> str:
        """Carries out every pending order, and gives the group's place."""
        reply = self.call(f"orders?incarnation={incarnation}&wait_ms=200")
        acks = []
        for order in reply["orders"]:
            acks.append({key: order[key] for key in ("shard", "epoch", "step")})
            if order["step"] == "acquire":
                self.write(order["shard"], order["epoch"])
                self.held[order["shard"]] = order["epoch"]
            elif order["step"] == "release":
                self.held.pop(order["shard"], None)
            elif order["step"] not in ("prepare", "drop"):
                acks[-1]["error"] = "this worker does not know the step"
        if acks:
            self.call("ack", {"incarnation": incarnation, "acks": acks})
        return str(reply["place"])

    def serve(self, incarnation: int, lease: float) -> None:
        """Returns when the group has left."""
        valid_until, place = 0.0, "joined"
        while True:
            try:
                if self.stopping.is_set() or place == "left":
                    leave = {"incarnation": incarnation, "mode": "leave"}
                    if self.call("detach", leave)["place"] == "left":
                        return
                sent = now()
                self.call("renew", {"incarnation": incarnation})
                valid_until = sent + 0.9 * lease
                place = self.obey(incarnation)
            except TryAgain:
                if self.stopping.is_set() and now() >= valid_until:
                    return
            for shard, epoch in self.held.items():
                if now() < valid_until:
                    self.write(shard, epoch)

    def run(self) -> None:
        resume = False
        # A retry keeps its key, so an attach whose reply was lost is not made twice.
        key = str(uuid.uuid4())
        while not self.stopping.is_set():
            try:
                attached = self.call("attach", {"resume": resume}, key)
                resume, key = True, str(uuid.uuid4())
                if attached["incarnation"] != 0:
                    self.serve(attached["incarnation"], attached["lease_ms"] / 1000)
                return
            except TryAgain as failure:
                # The controller remembers a refusal, and would repeat it for this key.
                if failure.args == ("conflict",):
                    key = str(uuid.uuid4())
            except LeaseLost:
                self.held.clear()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("usage: worker.py GROUP DATABASE")
    worker = Worker(sys.argv[1], sys.argv[2])
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, lambda *_: worker.stopping.set())
    worker.run()
