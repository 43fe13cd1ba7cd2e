"""Schemes, names, refused settings and silent nodes."""

import asyncio
import os
import signal
import socket
import threading

import pytest
from support import BINARY, PATIENCE, LossyProxy, cli, eventually, free_address

from shardwright import Client, Error, NotServing, Worker, aio


class Idle:
    def acquire(self, order):
        pass

    def release(self, order):
        pass


class Follower(Idle):
    def follow(self, order):
        pass


def test_an_https_endpoint_never_gets_plain_text():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(Error):
            Client([address, f"HTTPS://{address}"], token="t", timeout=0.1).maps()
        with listener.accept()[0] as connection:
            assert connection.recv(1) == b"\x16"
    for endpoints in ("https://a:1,http://b:1", "grpcs://a:1"):
        with pytest.raises(Error, match="https"):
            Client(endpoints)


def test_a_name_works_wherever_a_shard_is_meant(shardwright_controller, jobs):
    client = shardwright_controller.client
    client.create_map("tenants", mode="leased", named=True, standbys=1)
    tenants = client.map("tenants")
    with (
        Worker(tenants, "a", Follower(), on_exit="restart") as a,
        Worker(tenants, "b", Follower(), on_exit="restart"),
        tenants.router() as router,
    ):
        tenants.add_shards("acme", group="a")
        tenants.move("acme", "a", pin=True)
        eventually(lambda: router.shard_count and router.standbys("acme"))
        assert [it.group for it in router.standbys("acme")] == ["b"]
        tenants.settled()
        with a.guard("acme") as guard:
            assert guard.shard == router.route_shard("acme").shard
        a.report_failure("acme", "no database")
        assert eventually(lambda: tenants.status().failing)[0].error == "no database"
        a.clear_failure("acme")
        eventually(lambda: not tenants.status().failing)
    with Worker(jobs, "a", Idle()) as worker, pytest.raises(Error, match="numbers"):
        worker.report_failure("acme", "ignored")


def test_a_worker_that_the_controller_refuses_raises_at_once(
    shardwright_controller, jobs
):
    async def main():
        shards = aio.Client(shardwright_controller.endpoint).map("jobs")
        async with aio.Worker(shards, "a", Idle(), zone="not a zone"):
            pytest.fail("it entered")

    with pytest.raises(Error, match="not a zone"):
        asyncio.run(main())
    with pytest.raises(Error, match="servers"):
        Worker(jobs, "a", Idle(), servers=[f"s:{it}" for it in range(99)]).start()


def test_a_wait_on_a_node_that_goes_silent_ends_without_its_own_timeout(spawn):
    address = free_address()
    node = spawn(BINARY, "controller", "--listen", address)
    client = Client(address, timeout=60)
    client.create_map("jobs", 1, "leased")
    errors = []

    def poll():
        query = {"cursor": 10**12, "wait_ms": 60_000}
        node = client._transport._nodes[0]
        target = "/v1/maps/jobs/reports?" + "&".join(
            f"{k}={v}" for k, v in query.items()
        )
        try:
            # With no timeout, only a failed ping can end this.
            client._transport._attempt(node, "GET", target, None, {}, 10**6, False)
        except Error as error:
            errors.append(error.code)

    node.signal(signal.SIGSTOP)
    threading.Thread(target=poll, daemon=True).start()
    assert eventually(lambda: errors) == ["unavailable"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_gets_no_guard(jobs):
    with Worker(jobs, "a", Idle()) as worker:
        eventually(lambda: jobs.status().holders == ["a", "a"])
        jobs.settled()
        with worker.guard(0):
            pass
        if (child := os.fork()) == 0:
            try:
                worker.guard(0)
            except NotServing:
                os._exit(0)
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_has_its_own_connections_and_routes(shardwright_controller):
    client = shardwright_controller.client
    table, node = client.map("default"), client._transport._nodes[0]

    def next_port():
        connection = node.connect(PATIENCE)
        node.keep(connection)
        return connection.sock.getsockname()[1]

    with table.router() as router:
        table.info()
        parents_port = next_port()
        if (child := os.fork()) == 0:
            status = 1
            try:
                assert next_port() != parents_port
                eventually(lambda: router.route_shard(0).holder == "a")
                status = 0
            finally:
                os._exit(status)
        cli([shardwright_controller.endpoint], "join", "a")
        assert os.waitpid(child, 0)[1] == 0
        eventually(lambda: router.route_shard(0).holder == "a")
        assert next_port() == parents_port


def test_an_acquire_that_outlasts_its_lease_is_released_when_it_returns(
    shardwright_controller, caplog
):
    client, may_return, calls = shardwright_controller.client, threading.Event(), []
    client.create_map("jobs", 1, "leased", lease_ms=1000)
    proxy, jobs = LossyProxy(shardwright_controller.endpoint), client.map("jobs")

    class Slow:
        def acquire(self, order):
            calls.append("acquire")
            may_return.wait()

        def release(self, order):
            calls.append("release")

    far = Client([proxy.address]).map("jobs")
    with Worker(far, "a", Slow(), step_timeout=0.2, on_exit="restart"):
        eventually(lambda: calls)
        proxy.close()
        proxy.lose = lambda: True
        eventually(lambda: "was not released" in caplog.text)
        eventually(lambda: jobs.status().holders == [None])
        may_return.set()
        eventually(lambda: calls == ["acquire", "release"])


def test_cancelling_an_asyncio_worker_leaves_nothing_behind(jobs):
    async def main():
        map = aio.Client([it.endpoint for it in jobs._transport._nodes]).map("jobs")
        worker = aio.Worker(map, "a", Idle())
        starting = asyncio.create_task(worker.start())
        await asyncio.sleep(0)
        starting.cancel()
        await asyncio.to_thread(eventually, lambda: worker._running)
        await worker.stopped(PATIENCE)

        async with aio.Worker(map, "b", Idle()) as worker:
            before = threading.active_count()
            for _ in range(100):
                with pytest.raises(asyncio.TimeoutError):
                    await asyncio.wait_for(worker.stopped(), 0.001)
            assert threading.active_count() < before + 50

    asyncio.run(main())
