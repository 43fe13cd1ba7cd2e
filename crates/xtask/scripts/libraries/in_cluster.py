"""Python libraries that use scripts, against a cluster. Its argument is one node's address."""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from django.conf import settings
from django.core.cache import cache
from limits import parse, storage, strategies
from redis.cluster import RedisCluster

THREADS = 4
ROUNDS = 25


class ClusterFactory:
    """Tells django-redis how to connect to a cluster."""

    def __init__(self, options: dict[str, Any]) -> None:
        pass

    def connect(self, url: str) -> RedisCluster:
        return RedisCluster.from_url(url)


def lock(url: str) -> None:
    client: Any = RedisCluster.from_url(url)

    def count(_: int) -> None:
        with client.lock("lock", timeout=60, sleep=0.005) as held:
            assert held.extend(1)
            client.set("locked", int(client.get("locked") or 0) + 1)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(count, range(THREADS * ROUNDS)))
    assert int(client.get("locked")) == THREADS * ROUNDS


def django_redis(url: str) -> None:
    backend = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": url}
    settings.configure(
        CACHES={"default": backend},
        DJANGO_REDIS_CONNECTION_FACTORY="__main__.ClusterFactory",
    )
    cache.set("hits", 0, timeout=600)
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(lambda _: cache.incr("hits"), range(THREADS * ROUNDS)))
    assert cache.get("hits") == THREADS * ROUNDS


def limits(url: str) -> None:
    store = storage.storage_from_string(url.replace("redis:", "redis+cluster:"))
    assert isinstance(store, storage.Storage)
    limit = parse("10/year")
    for name, strategy in strategies.STRATEGIES.items():
        limiter = strategy(store)
        assert sum(limiter.hit(limit, name) for _ in range(ROUNDS)) == 10, name


if __name__ == "__main__":
    for check in (lock, django_redis, limits):
        check(f"redis://{sys.argv[1]}")
        print(f"{check.__name__} works")
