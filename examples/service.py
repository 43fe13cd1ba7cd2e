"""A sharded counter over HTTP. Start any number of these: service.py NAME PORT"""

import asyncio
import os
import signal
import sqlite3
import sys
from contextlib import suppress
from functools import partial

import aiohttp
from aiohttp import web
from shardwright.aio import Client, NotServing, Order, Route, Worker

FORWARDED = "Shardwright-Forwarded"
db = sqlite3.connect("counters.db", isolation_level=None)  # Stands for your database.
db.execute("CREATE TABLE IF NOT EXISTS fence (shard, epoch)")
db.execute("CREATE TABLE IF NOT EXISTS counts (key PRIMARY KEY, n)")
COUNT = """INSERT INTO counts SELECT ?, 1 WHERE ? = (SELECT max(epoch) FROM fence
           WHERE shard = ?) ON CONFLICT DO UPDATE SET n = n + 1 RETURNING n"""


class Counters:
    async def acquire(self, order: Order) -> None:  # Shuts earlier holders out.
        db.execute("INSERT INTO fence VALUES (?, ?)", (order.shard, order.epoch))

    async def release(self, order: Order) -> None: ...  # Nothing is kept in memory.


async def forward(request: web.BaseRequest, route: Route) -> web.Response:
    url, headers = f"http://{route.servers[0]}{request.raw_path}", {FORWARDED: "1"}
    with suppress(aiohttp.ClientConnectorError):
        async with aiohttp.request("POST", url, headers=headers) as reply:
            if reply.status != 421:
                return web.Response(status=reply.status, body=await reply.read())
    raise NotServing  # It did not run, so it is safe to try again.


async def main(name: str, port: int) -> None:
    async def count(request: web.BaseRequest) -> web.Response:
        key = request.path[1:]
        with suppress(NotServing), await worker.wait_guard(key) as guard:
            for (n,) in db.execute(COUNT, (key, guard.epoch, guard.shard)).fetchall():
                return web.json_response(n)
        if FORWARDED in request.headers:
            return web.Response(status=421)
        return await router.call_async(key, partial(forward, request))

    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    client = Client(os.getenv("SHARDWRIGHT_ENDPOINTS", "127.0.0.1:7400"))
    shards = client.map(os.getenv("SHARDWRIGHT_MAP", "counts"))
    router = await shards.router()
    worker = Worker(shards, name, Counters(), servers=[f"127.0.0.1:{port}"])
    await loop.create_server(web.Server(count), "127.0.0.1", port)
    async with worker:  # At its end, the shards are handed off.
        await stop.wait()
    await asyncio.sleep(1)  # Requests on old routes are still on their way.


asyncio.run(main(sys.argv[1], int(sys.argv[2])))
