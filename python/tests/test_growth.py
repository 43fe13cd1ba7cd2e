"""Growth and rules, from Python."""

import pytest
from support import eventually

from shardwright import Error, Growth, Rule, Worker, shard_of_key


class Plain:
    def acquire(self, order):
        pass

    def release(self, order):
        pass


class Counters(Plain):
    def __init__(self):
        self.keys = {}
        self.parents = {}

    def acquire(self, order):
        self.keys.setdefault(order.shard, set())
        self.parents[order.shard] = order.parent

    def grow(self, growth):
        self.keys = {
            child: {key for key in keys if shard_of_key(key, growth.after) == child}
            for parent, keys in self.keys.items()
            for child in growth.children(parent)
        }


def test_a_service_divides_its_state_and_keeps_every_key(jobs):
    service, keys = Counters(), [f"key{number}" for number in range(50)]
    with Worker(jobs, "a", service) as worker, jobs.router() as router:
        eventually(lambda: len(worker.held()) == 2)
        # A child gets an epoch of its own only if the controller has heard that its parent was acquired.
        jobs.settled()
        for key in keys:
            with worker.guard_key(key) as guard:
                service.keys[guard.shard].add(key)
        highest = max(worker.held().values())
        assert jobs.grow(8).growth == Growth(2, 8)
        jobs.settled()
        eventually(lambda: router.shard_count == 8)
        assert service.parents == {child: child // 4 for child in range(8)}
        for key in keys:
            with worker.guard_key(key) as guard:
                assert key in service.keys[guard.shard] and guard.epoch > highest
                assert router.route(key).shard == guard.shard


def test_a_service_with_no_grow_method_blocks_it(jobs):
    with Worker(jobs, "plain", Plain()), pytest.raises(Error, match="shard: plain"):
        jobs.grow(4)


def test_a_rule_sends_a_shard_to_the_worker_with_its_label(jobs):
    with (
        Worker(jobs, "small", Plain()),
        Worker(jobs, "large", Plain(), labels={"size": "big"}),
    ):
        jobs.add_rule("big", [0], require={"size": "big"})
        assert jobs.settled().holders == ["large", "small"]
        assert jobs.query().rules == {"big": Rule(["0"], {"size": "big"})}
        assert jobs.remove_rule("big").changed
