"""One set of faults, against each kind of worker, as real processes.

Each worker in `subjects` keeps taking requests for its shards. A request adds one to a
count that is kept in memory, and is stored only at the release. Each is logged with a
time from before it was admitted and one from after. SIGUSR1 blocks the service.
"""

import random
import signal
import sys
import time
from collections import namedtuple
from itertools import pairwise
from pathlib import Path

import pytest
from support import BINARY, LossyProxy, cli, eventually, free_address

from shardwright import Client

SUBJECTS = Path(__file__).parent / "subjects"
SHARDS = 4
LEASE_MS = 3000
Request = namedtuple("Request", "shard epoch count before after")


def command(kind, group):
    if kind == "rust":
        return [BINARY.parent / "examples/scenario_worker", group]
    if kind == "command":
        child = [sys.executable, SUBJECTS / "worker.py", "child", group]
        return [BINARY, "worker", "--map", "jobs", "--group", group, "--", *child]
    return [sys.executable, SUBJECTS / "worker.py", kind, group]


class Scene:
    def __init__(self, kind, spawn, directory):
        self.kind, self.spawn, self.log = kind, spawn, directory / "requests"
        self.log.touch()
        self.endpoints = [free_address() for _ in range(3)]
        founders = ",".join(f"{n}={it}" for n, it in enumerate(self.endpoints, 1))
        self.nodes = [
            spawn(BINARY, "controller", f"--id={n}", "--bootstrap", founders)
            for n in (1, 2, 3)
        ]
        client = Client(self.endpoints, timeout=120)
        client.create_map("jobs", SHARDS, "leased", lease_ms=LEASE_MS)
        self.jobs = client.map("jobs")
        self.workers = {}
        self.leader = cli(self.endpoints, "member", "list")["leader"] - 1

    def start(self, groups):
        endpoints = ",".join(self.endpoints)
        for group in groups:
            words = command(self.kind, group)
            self.workers[group] = self.spawn(*words, SHARDWRIGHT_ENDPOINTS=endpoints)

    def requests(self):
        lines = self.log.read_text().split("\n")[:-1]
        return [Request(*map(int, line.split())) for line in lines]

    def until_served_by(self, groups):
        """Waits until each shard takes new requests at its holder's epoch."""
        start = len(self.requests())

        def is_served():
            status = self.jobs.status()
            with self.jobs.router() as router:
                now = {(it, router.route_shard(it).epoch) for it in range(SHARDS)}
            taken = {(it.shard, it.epoch) for it in self.requests()[start:]}
            return (
                status.settled and set(status.holders) == set(groups) and now <= taken
            )

        eventually(is_served)

    def assert_no_overlap(self):
        for shard in range(SHARDS):
            spans = {}
            for it in self.requests():
                if it.shard == shard:
                    first, last = spans.get(it.epoch, (it.after, it.before))
                    spans[it.epoch] = (min(first, it.after), max(last, it.before))
            for old, new in pairwise(sorted(spans)):
                assert spans[old][1] < spans[new][0], f"shard {shard}, epoch {old}"


@pytest.fixture(params=["rust", "threads", "asyncio", "command"])
def scene(request, spawn, tmp_path):
    scene = Scene(request.param, spawn, tmp_path)
    yield scene
    scene.assert_no_overlap()


def test_planned_moves_lose_no_request_though_replies_are_lost(scene):
    # Only the leader's, because a follower would send the workers past the proxy.
    proxy = LossyProxy(scene.endpoints[scene.leader])
    scene.endpoints = [proxy.address]
    scene.jobs.configure(lease_ms=20_000)
    scene.start("ab")
    scene.until_served_by("ab")
    chance = random.Random(1)
    proxy.lose = lambda: chance.random() < 0.1
    scene.start("c")
    scene.until_served_by("abc")
    while proxy.lost < 20:
        scene.jobs.move(0, "b" if scene.jobs.query().shards[0] == "a" else "a")
        scene.jobs.settled(120)
    scene.workers["a"].terminate()
    scene.until_served_by("bc")
    for shard in range(SHARDS):
        counts = [it.count for it in scene.requests() if it.shard == shard]
        assert counts == list(range(1, len(counts) + 1))
    proxy.close()


def test_workers_that_are_killed_stopped_or_blocked_lose_their_shards(scene):
    scene.start("ab")
    scene.until_served_by("ab")
    scene.workers["a"].kill()
    scene.until_served_by("b")
    scene.start("c")
    scene.until_served_by("bc")

    scene.workers["b"].signal(signal.SIGSTOP)
    scene.until_served_by("c")
    scene.workers["b"].signal(signal.SIGCONT)
    scene.until_served_by("bc")

    # A worker that shares its service's event loop loses its lease when that is blocked.
    # One with threads of its own goes on obeying orders. `worker` has no part in this.
    if scene.kind != "command":
        # A shard is parked if three holders in turn die within a second of acquiring it.
        time.sleep(1 + LEASE_MS / 1000)
        (scene.log.parent / "blocked").touch()
        scene.workers["c"].signal(signal.SIGUSR1)
        if scene.kind == "threads":
            scene.jobs.update("c", weight=0)
        scene.until_served_by("b")
        (scene.log.parent / "blocked").unlink()
        if scene.kind == "threads":
            scene.jobs.update("c", weight=1)
        scene.until_served_by("bc")


def test_an_election_and_an_outage_move_nothing(scene):
    scene.start("ab")
    scene.until_served_by("ab")
    version = scene.jobs.query().version
    leader = scene.nodes[scene.leader]
    leader.kill()
    scene.until_served_by("ab")
    leader.start()

    for node in scene.nodes:
        node.kill()
    # Each worker stores its counts when its lease lapses.
    stored = [scene.log.parent / f"count{shard}" for shard in range(SHARDS)]
    for file in stored:
        file.unlink(missing_ok=True)
    eventually(lambda: all(file.exists() for file in stored))
    for node in scene.nodes:
        node.start()
    scene.until_served_by("ab")
    assert scene.jobs.query().version == version
