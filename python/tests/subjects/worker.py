"""The Python workers of test_scenarios.py, and the child of `shardwright worker`."""

import asyncio
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from shardwright import Client, NotServing, Worker, aio

kind, group = sys.argv[1:]
log = os.open("requests", os.O_WRONLY | os.O_APPEND)
counts = {}
stopping, must_block = threading.Event(), threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stopping.set())
signal.signal(signal.SIGUSR1, lambda *_: must_block.set())


def load(shard):
    file = Path(f"count{shard}")
    counts[shard] = int(file.read_text() or 0) if file.exists() else 0


def store(shard):
    Path(f"count{shard}").write_text(str(counts.pop(shard, 0)))


def record(shard, epoch, before, after):
    counts[shard] += 1
    os.write(log, f"{shard} {epoch} {counts[shard]} {before} {after}\n".encode())


def block_if_asked():
    while must_block.is_set() and Path("blocked").exists():
        time.sleep(0.01)
    must_block.clear()


class Service:
    def acquire(self, order):
        load(order.shard)

    def release(self, order):
        store(order.shard)


def with_threads():
    jobs = Client(os.environ["SHARDWRIGHT_ENDPOINTS"]).map("jobs")

    def serve():
        while True:
            block_if_asked()
            time.sleep(0.005)
            for shard in range(4):
                before = time.time_ns()
                with suppress(NotServing), worker.guard(shard) as guard:
                    after = time.time_ns()
                    time.sleep(0.005)
                    record(shard, guard.epoch, before, after)

    with Worker(jobs, group, Service()) as worker:
        threading.Thread(target=serve, daemon=True).start()
        while not stopping.is_set():
            time.sleep(0.01)


async def with_asyncio():
    jobs = aio.Client(os.environ["SHARDWRIGHT_ENDPOINTS"]).map("jobs")

    async def serve():
        while True:
            block_if_asked()
            await asyncio.sleep(0.005)
            for shard in range(4):
                before = time.time_ns()
                with suppress(NotServing), worker.guard(shard) as guard:
                    after = time.time_ns()
                    await asyncio.sleep(0.005)
                    record(shard, guard.epoch, before, after)

    async with aio.Worker(jobs, group, Service()) as worker:
        serving = asyncio.create_task(serve())
        while not stopping.is_set():
            await asyncio.sleep(0.01)
    serving.cancel()


def as_child():
    shard, epoch = (int(os.environ[f"SHARDWRIGHT_{it}"]) for it in ("SHARD", "EPOCH"))
    load(shard)
    while not stopping.is_set():
        record(shard, epoch, time.time_ns(), time.time_ns())
        time.sleep(0.02)
    store(shard)


if kind == "asyncio":
    asyncio.run(with_asyncio())
else:
    {"threads": with_threads, "child": as_child}[kind]()
