"""Keeps jobs flowing through one library, until SIGTERM. Then each that was accepted must get done.

Its argument is the library, and REDIS_URL is all that the library is told. The workers import this module.
"""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import arq
import celery
import dramatiq
import redis
import rq
from arq.connections import RedisSettings
from django.conf import settings
from django.core.cache import cache
from dramatiq.brokers.redis import RedisBroker

URL = os.environ["REDIS_URL"]
PAUSE = 0.25
client: Any = redis.Redis.from_url(URL)


def record(number: int) -> None:
    client.sadd("done", number)


def work(number: int) -> int:
    record(number)
    return 2 * number


async def async_work(_: dict[str, Any], number: int) -> int:
    return work(number)


app = celery.Celery("jobs", broker=URL, backend=URL)
celery_work = app.task(name="work")(work)
dramatiq.set_broker(RedisBroker(url=URL))  # type: ignore[no-untyped-call]
dramatiq_work = dramatiq.actor(actor_name="work")(record)


class ArqSettings:
    functions = (async_work,)
    redis_settings = RedisSettings.from_dsn(URL)


def by_celery(number: int) -> None:
    assert celery_work.delay(number).get(timeout=120) == 2 * number


def by_arq(number: int) -> None:
    async def enqueue() -> None:
        pool = await arq.create_pool(ArqSettings.redis_settings)
        assert await pool.enqueue_job("async_work", number)
        await pool.aclose()

    asyncio.run(enqueue())


def by_django(number: int) -> None:
    if not settings.configured:
        backend = "django.core.cache.backends.redis.RedisCache"
        settings.configure(CACHES={"default": {"BACKEND": backend, "LOCATION": URL}})
        cache.set_many({"count": 0, "other": [1]})
    assert cache.incr("count") == number + 1
    assert cache.get_many(["count", "other"]) == {"count": number + 1, "other": [1]}
    work(number)


# How each takes a job, and the arguments of `python -m` that start its worker.
LIBRARIES: dict[str, tuple[Callable[[int], object], str]] = {
    "django": (by_django, ""),
    "celery": (by_celery, "celery --app jobs.app worker --concurrency 1"),
    "rq": (
        lambda number: rq.Queue(connection=client).enqueue("jobs.work", number),
        f"rq.cli worker --url {URL} --worker-class rq.SimpleWorker",
    ),
    "arq": (by_arq, "arq jobs.ArqSettings"),
    "dramatiq": (dramatiq_work.send, "dramatiq jobs --processes 1"),
}


def flow(submit: Callable[[int], object]) -> int:
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    accepted = 0
    while not stop.wait(PAUSE):
        submit(accepted)
        accepted += 1
    while client.scard("done") < accepted:
        time.sleep(PAUSE)
    return accepted


def main(library: str) -> None:
    submit, worker = LIBRARIES[library]
    command = [sys.executable, "-m", *worker.split()]
    process = subprocess.Popen(command, cwd=sys.path[0]) if worker else None
    try:
        accepted = flow(submit)
    finally:
        if process:
            process.terminate()
            process.wait()
    print(f"{library}: {accepted} jobs were accepted and done")


if __name__ == "__main__":
    main(sys.argv[1])
