"""Counts through redis-py, at its defaults, until SIGTERM. Any error is a failure."""

import signal
import sys
import threading

from redis.cluster import RedisCluster

KEYS = 100


def main(seed: str) -> None:
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    host, port = seed.split(":")
    client = RedisCluster(host=host, port=int(port))
    print("connected", flush=True)
    rounds = 0
    while not stop.is_set():
        key, expected = f"python:{rounds % KEYS}", rounds // KEYS + 1
        seen = (client.incr(key), client.get(key))
        if seen != (expected, str(expected).encode()):
            sys.exit(f"{key} is {seen!r} in round {rounds}")
        rounds += 1
    if rounds < KEYS:
        sys.exit(f"only {rounds} rounds were run")
    print(f"redis-py: {rounds} rounds")


if __name__ == "__main__":
    main(sys.argv[1])
