"""Standbys, named shards and load, from Python."""

import sys
import threading
from contextlib import ExitStack, suppress
from http.client import HTTPConnection

import pytest
from support import ROOT, eventually, free_address

from shardwright import Error, NotServing, Worker


class Tenants:
    def __init__(self):
        self.calls = []

    def acquire(self, order):
        self.calls.append(("acquire", order.name))

    def release(self, order):
        self.calls.append(("release", order.name))

    def drop(self, order):
        self.calls.append(("drop", order.name))


def ask(address, method, path, body=None):
    with suppress(OSError):
        connection = HTTPConnection(address)
        connection.request(method, path, body)
        reply = connection.getresponse()
        text = reply.read().decode()
        connection.close()
        return text if reply.status == 200 else None


def test_the_cache_keeps_its_keys_through_a_kill_and_a_rolling_restart(
    shardwright_controller, spawn
):
    client, endpoint = shardwright_controller.client, shardwright_controller.endpoint
    client.create_map("cache", 6, "leased", standbys=1, lease_ms=4000)
    cache = client.map("cache")
    addresses = {name: free_address() for name in ("east1", "east2", "west1")}
    processes = {
        name: spawn(
            sys.executable,
            ROOT / "examples/cache.py",
            name,
            it[10:],
            name[:4],
            SHARDWRIGHT_ENDPOINTS=endpoint,
        )
        for name, it in addresses.items()
    }

    def is_whole():
        status = cache.status()
        return status.settled and status.healthy and len(set(status.holders)) == 3

    def call(method, key, body=None):
        def attempt():
            servers = router.route(key).servers
            return servers and ask(servers[0], method, f"/{key}", body)

        return eventually(attempt)

    def is_copied(key):
        shard = router.route(key).shard
        (standby,) = router.standbys(shard, "west")
        return key in ask(standby.servers[0], "GET", f"/changes/{shard}/0")

    eventually(is_whole)
    keys = [f"key{n}" for n in range(20)]
    with cache.router() as router:
        assert [call("PUT", key, key.upper()) for key in keys] == [
            key.upper() for key in keys
        ]
        eventually(lambda: all(map(is_copied, keys)))
        processes["west1"].kill()
        assert [call("GET", key) for key in keys] == [key.upper() for key in keys]
        assert len(cache.status().short) == 6 and not cache.permit("east1")
        processes["west1"].start()

        for name, process in processes.items():
            eventually(lambda name=name: cache.permit(name))
            process.terminate()
            process.start()
        eventually(is_whole)
        assert [call("GET", key) for key in keys] == [key.upper() for key in keys]


def test_a_named_shard_is_served_routed_and_dropped_by_its_name(shardwright_controller):
    shardwright_controller.client.create_map("tenants", mode="leased", named=True)
    tenants, service = shardwright_controller.client.map("tenants"), Tenants()
    with (
        Worker(tenants, "a", service, on_exit="restart") as worker,
        tenants.router() as router,
    ):
        assert tenants.add_shards(["acme", "7"]).added == ("7", "acme")
        eventually(lambda: len(service.calls) == 2 and router.shard_count == 2)
        tenants.settled()
        with worker.guard_key(b"acme") as guard:
            assert (
                guard.shard
                == router.route("acme").shard
                == tenants.locate("acme").shard
            )
        assert tenants.report_loads({"acme": 5, "nobody": 1}) == ["nobody"]

        outcome = tenants.remove_shards("acme, nobody")
        assert (outcome.removed, outcome.ignored, outcome.moves[0].name) == (
            ("acme",),
            ["nobody"],
            "acme",
        )
        tenants.settled()
        assert service.calls[2:] == [("release", "acme"), ("drop", "acme")]
        with pytest.raises(NotServing):
            worker.guard_key("acme")
        eventually(lambda: router.shard_count == 1)
        for find in (router.route, tenants.locate):
            with pytest.raises(Error) as refused:
                find("acme")
            assert refused.value.code == "not_found"


def test_tenants_with_skewed_traffic_even_themselves_out(shardwright_controller):
    settings = {"balance": "load", "min_load": 0, "load_window_ms": 3600}
    shardwright_controller.client.create_map(
        "tenants", mode="leased", named=True, **settings
    )
    tenants = shardwright_controller.client.map("tenants")
    weights = {
        f"t{n}": weight for n, weight in enumerate([8, 7, 6, 5, 4, 4, 3, 3, 2, 2, 2, 2])
    }
    done = threading.Event()

    def keep_asking():
        while not done.wait(0.002):
            for name, weight in weights.items():
                for worker in workers * weight:
                    with suppress(NotServing), worker.guard_key(name):
                        pass

    def peak():
        config = tenants.query()
        placed = list(zip(config.names, config.shards, strict=True))
        return (
            max(
                sum(weights[name] for name, it in placed if it == group)
                for group in "abc"
            )
            / 16
        )

    with ExitStack() as stack:
        workers = [
            stack.enter_context(Worker(tenants, it, Tenants(), on_exit="restart"))
            for it in "abc"
        ]
        eventually(lambda: len(tenants.query().groups) == 3)
        tenants.add_shards(list(weights)[:4], group="a")
        tenants.add_shards(list(weights)[4:])
        assert peak() > 1.5
        threading.Thread(target=keep_asking).start()
        stack.callback(done.set)
        eventually(lambda: peak() <= 1.15)
        assert all(it.load for it in tenants.settled(120).groups)
