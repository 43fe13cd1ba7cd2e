"""The cost of a guard, and one worker that holds 10,000 shards under load.

Run it with the package installed, and a release build of `shardwright` on the PATH.
"""

import threading
import time
import timeit

from shardwright import Order, Worker
from shardwright.testing import Controller

SHARDS = 10_000
LEASE_SECONDS = 2
BUSY_SECONDS = 30


class Counting:
    def __init__(self) -> None:
        self.releases = 0

    def acquire(self, order: Order) -> None: ...

    def release(self, order: Order) -> None:
        self.releases += 1


def microseconds(statement: str, worker: Worker) -> float:
    names = {"worker": worker, "lock": threading.Lock()}
    return min(timeit.repeat(statement, globals=names, number=100_000, repeat=9)) * 10


def main() -> None:
    with Controller() as controller:
        client = controller.client
        client.create_map("jobs", SHARDS, "leased", lease_ms=LEASE_SECONDS * 1000)
        jobs, service = client.map("jobs"), Counting()
        started = time.monotonic()
        with Worker(jobs, "a", service, on_exit="restart") as worker:
            while jobs.settled().version == 0:
                time.sleep(0.01)
            print(f"{SHARDS} shards acquired in {time.monotonic() - started:.1f} s")
            lock = microseconds("with lock: pass", worker)
            for call in ("guard(7)", "guard_key('user:42')"):
                cost = microseconds(f"with worker.{call}: pass", worker)
                print(f"{call}: {cost:.2f} µs, {cost / lock:.1f}x a free lock")
            # An expiry would raise NotServing here.
            deadline = time.monotonic() + BUSY_SECONDS
            while time.monotonic() < deadline:
                for shard in range(SHARDS):
                    with worker.guard(shard):
                        pass
            print(
                f"{service.releases} released in {BUSY_SECONDS} s of a busy interpreter"
            )


if __name__ == "__main__":
    main()
