import asyncio
import threading

import pytest
from support import eventually

from shardwright import Error, NotServing, Worker, aio


class Recording:
    def __init__(self):
        self.orders = []
        self.error = None

    def acquire(self, order):
        if self.error:
            raise self.error
        self.orders.append(order)

    def release(self, order):
        self.orders.append(order)

    def steps(self, shard):
        return [order.step for order in self.orders if order.shard == shard]


def serves(worker, *shards):
    try:
        for shard in shards:
            with worker.guard(shard):
                pass
    except NotServing:
        return False
    return True


def test_a_release_waits_for_guards_and_names_the_epoch_to_fence_with(jobs):
    first, second = Recording(), Recording()
    with Worker(jobs, "a", first) as a:
        eventually(lambda: serves(a, 0, 1))
        assert not serves(a, 2) and not serves(a, -1)
        guard = a.guard(1)
        with Worker(jobs, "b", second) as b:
            with guard:
                eventually(lambda: not serves(a, 1))
                assert jobs.status().holders[1] == "a" and first.steps(1) == ["acquire"]
            eventually(lambda: serves(b, 1))
            release = first.orders[-1]
            assert (release.held_epoch, release.peer) == (guard.epoch, "b")
            assert release.epoch == b.guard(1).epoch > guard.epoch
        assert second.steps(1) == ["acquire", "release"]
        eventually(lambda: serves(a, 0, 1))
    assert jobs.query().groups == {} and not serves(a, 0)


def test_a_restart_moves_nothing_and_an_operators_leave_stops_the_worker(jobs):
    with Worker(jobs, "a", Recording(), on_exit="restart") as worker:
        eventually(lambda: serves(worker, 0, 1))
    with Worker(jobs, "a", Recording()) as worker:
        eventually(lambda: serves(worker, 0, 1))
        assert jobs.query().version == 1
        jobs.leave("a")
        worker.stopped(120)


@pytest.mark.parametrize("error", [KeyError("t\udc80"), SystemExit(1), StopIteration()])
def test_failures_show_in_the_status_until_they_end(jobs, error):
    service = Recording()
    service.error = error
    with Worker(jobs, "a", service) as worker:
        failing = eventually(lambda: jobs.status().failing)[0]
        assert failing.group == "a" and type(error).__name__ in failing.error
        assert not serves(worker, 0)
        service.error = None
        eventually(lambda: jobs.settled().healthy)
        worker.report_failure(1, ValueError("lag"))
        assert eventually(lambda: jobs.status().failing)[0].error == "lag"
        worker.clear_failure(1)
        eventually(lambda: jobs.status().healthy)


def test_calls_for_one_shard_never_overlap_even_after_a_timeout(jobs):
    returning, calls = threading.Event(), []

    class Hanging(Recording):
        def acquire(self, order):
            calls.append(order.shard)
            returning.wait(120)

    with Worker(jobs, "a", Hanging(), step_timeout=0.05) as worker:
        eventually(lambda: "still not returned" in jobs.status().verdict)
        assert sorted(calls) == [0, 1]
        returning.set()
        eventually(lambda: serves(worker, 0, 1))


def test_a_durable_worker_must_attach_to_leave(shardwright_controller):
    shardwright_controller.client.create_map("dbs", 2, "durable")
    dbs = shardwright_controller.client.map("dbs")
    with (
        Worker(dbs, "a", Recording(), on_exit="restart"),
        Worker(dbs, "a", Recording(), on_exit="restart") as waiting,
        pytest.raises(TimeoutError),
    ):
        waiting.leave(1)


def test_a_durable_worker_resumes_only_what_its_data_has(shardwright_controller):
    shardwright_controller.client.create_map("dbs", 2, "durable")
    dbs = shardwright_controller.client.map("dbs")

    class Stored(Recording):
        def holdings(self):
            return {it.shard: it.epoch for it in self.orders[:1]}

        def report(self):
            return {"rows": 7}

    service = Stored()
    # It is the last group, so it cannot leave, and stops as for a restart.
    with Worker(dbs, "a", service, identity="disk") as worker:
        dbs.join({"a": []})
        eventually(lambda: serves(worker, 0, 1))
        eventually(lambda: dbs.status().groups[0].report == {"rows": 7})
        # An acquire that the controller has not heard of would be ordered again.
        dbs.settled()
    calls, kept = len(service.orders), service.orders[0].shard
    with Worker(dbs, "a", service, identity="disk", on_exit="restart") as worker:
        eventually(lambda: serves(worker, kept))
        assert not serves(worker, 1 - kept) and len(service.orders) == calls
        with pytest.raises(Error, match="with no group"):
            worker.leave()
    with (
        pytest.raises(Error, match="other data"),
        Worker(dbs, "a", Recording(), identity="wiped") as worker,
    ):
        worker.stopped(120)


def test_mistakes_are_named_at_once(shardwright_controller, jobs):
    class Async(Recording):
        async def acquire(self, order): ...

    with pytest.raises(TypeError, match="aio"):
        Worker(jobs, "a", Async()).start()
    with pytest.raises(TypeError, match="acquire"):
        Worker(jobs, "a", object())
    with pytest.raises(Error, match="table map"):
        Worker(shardwright_controller.client.map("default"), "a", Recording()).start()


def test_a_cancelled_hand_off_cancels_its_prepare(shardwright_controller, jobs):
    async def main():
        events = asyncio.Queue()

        class Slow(Recording):
            async def prepare(self, order):
                try:
                    await events.put("preparing")
                    await asyncio.Future()
                finally:
                    await asyncio.sleep(0.05)
                    await events.put("cancelled")

            async def drop(self, order):
                await events.put("dropped")

        shards = aio.Client([shardwright_controller.endpoint]).map("jobs")
        async with aio.Worker(shards, "a", Recording()) as a:
            while not serves(a, 0, 1):
                await asyncio.sleep(0.01)
            async with aio.Worker(shards, "b", Slow()):
                assert await events.get() == "preparing"
                await shards.move(1, "a")
                assert [await events.get() for _ in range(2)] == [
                    "cancelled",
                    "dropped",
                ]
                async with a.guard(1) as guard:
                    assert guard.shard == 1

    asyncio.run(asyncio.wait_for(main(), 120))
