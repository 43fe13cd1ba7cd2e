"""Sends one pipeline through redis-py once SIGHUP comes: a GET, and then an INCR."""

import signal
import sys

from redis.cluster import RedisCluster
from redis.exceptions import RedisError


def main(seed: str, read: str, counted: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    host, port = seed.split(":")
    client = RedisCluster(host=host, port=int(port))
    client.get(read)
    print("connected", flush=True)
    signal.sigwait([signal.SIGHUP])
    try:
        client.pipeline().get(read).incr(counted).execute()  # type: ignore[no-untyped-call]
    except RedisError as error:
        print(repr(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
