"""A cache whose standbys follow the primary. Run several: cache.py NAME PORT ZONE

PUT /KEY stores the body, and GET /KEY reads it. A standby asks its primary for what has
changed, ten times a second. So a failover loses only the last moment's writes.
"""

import asyncio
import os
import signal
import sys
from collections import defaultdict
from contextlib import suppress

from aiohttp import ClientError, ClientSession, ClientTimeout, web
from shardwright.aio import Client, NotServing, Order, Worker


class Cache:
    def __init__(self, http: ClientSession) -> None:
        self.http = http
        # For each shard and key: the number of the write, and the value.
        self.shards: dict[int, dict[str, tuple[int, str]]] = defaultdict(dict)
        self.writes = 0
        self.syncing: dict[int, asyncio.Task[None]] = {}
        self.worker: Worker

    def put(self, shard: int, key: str, value: str) -> None:
        self.writes += 1
        self.shards[shard][key] = (self.writes, value)

    async def pull(self, order: Order, after: int) -> int:
        """Copies the primary's writes since number `after`, and gives the latest."""
        url = f"http://{order.servers[0]}/changes/{order.shard}/{after}"
        async with self.http.get(url, raise_for_status=True) as reply:
            latest, changes = await reply.json()
        for key, value in changes.items():
            self.put(order.shard, key, value)
        return int(latest)

    async def keep_pulling(self, order: Order, after: int) -> None:
        try:
            while True:
                await asyncio.sleep(0.1)
                after = await self.pull(order, after)
        except (ClientError, asyncio.TimeoutError) as error:
            self.worker.report_failure(
                order.shard, error
            )  # Then `follow` is called again.

    async def follow(self, order: Order) -> None:
        after = await self.pull(order, 0)  # The copy is ready once this returns.
        self.syncing[order.shard] = asyncio.create_task(self.keep_pulling(order, after))

    async def unfollow(self, order: Order) -> None:
        if task := self.syncing.pop(order.shard, None):
            task.cancel()

    async def acquire(self, order: Order) -> None:
        if order.peer:  # A planned change: the old primary has its last writes.
            with suppress(ClientError, asyncio.TimeoutError):
                await self.pull(order, 0)

    async def release(self, order: Order) -> None: ...  # It may stay as a standby.

    async def drop(self, order: Order) -> None:
        self.shards.pop(order.shard, None)

    async def changes(self, request: web.Request) -> web.Response:
        shard, after = (int(request.match_info[it]) for it in ("shard", "after"))
        entries = self.shards[shard].items()
        newer = {key: value for key, (write, value) in entries if write > after}
        return web.json_response([self.writes, newer])

    async def serve(self, request: web.Request) -> web.Response:
        key, body = request.match_info["key"], await request.text()
        with suppress(NotServing), self.worker.guard_key(key) as guard:
            if request.method == "PUT":
                self.put(guard.shard, key, body)
            if entry := self.shards[guard.shard].get(key):
                return web.Response(text=entry[1])
            raise web.HTTPNotFound
        raise web.HTTPServiceUnavailable  # Look the key up again.


async def main(name: str, port: int, zone: str) -> None:
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    shards = Client(os.getenv("SHARDWRIGHT_ENDPOINTS", "127.0.0.1:7400")).map("cache")
    async with ClientSession(timeout=ClientTimeout(5)) as http:
        cache = Cache(http)
        servers = [f"127.0.0.1:{port}"]
        cache.worker = Worker(
            shards, name, cache, servers=servers, zone=zone, on_exit="restart"
        )
        app = web.Application()
        app.router.add_get("/changes/{shard}/{after}", cache.changes)
        app.router.add_route("*", "/{key}", cache.serve)
        await (runner := web.AppRunner(app)).setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        async with cache.worker:
            await stop.wait()


asyncio.run(main(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
