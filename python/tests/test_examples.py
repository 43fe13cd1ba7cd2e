import runpy
import signal
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from threading import Event

from support import ROOT, cli, eventually, free_address

SERVICE = ROOT / "examples/service.py"


def count(address, key, headers=None):
    """The count, or None if the request was turned away."""
    connection = HTTPConnection(address)
    connection.request("POST", f"/{key}", headers=headers or {})
    reply = connection.getresponse()
    body = reply.read()
    connection.close()
    return int(body) if reply.status == 200 else None


def test_the_guides_first_example_is_the_service_and_is_short():
    text = SERVICE.read_text()
    assert len(text.splitlines()) < 65 and text in (ROOT / "docs/python.md").read_text()


def test_the_service_counts_through_a_hand_off_and_is_fenced(
    shardwright_controller, spawn, tmp_path
):
    client, endpoint = shardwright_controller.client, shardwright_controller.endpoint
    client.create_map("counts", 4, "leased")
    counts = client.map("counts")
    addresses = {name: free_address() for name in "ab"}
    services = {
        name: spawn(
            sys.executable, SERVICE, name, it[10:], SHARDWRIGHT_ENDPOINTS=endpoint
        )
        for name, it in addresses.items()
    }
    eventually(lambda: set(counts.settled().holders) == {"a", "b"})
    leaving = services.pop(counts.locate("pears").holder)
    (other,) = services
    seen = [count(it, "pears") for it in addresses.values()]
    leaving.signal(signal.SIGTERM)
    while leaving.child.poll() is None:
        seen.append(count(addresses[other], "pears"))
    assert seen == list(range(1, len(seen) + 1))

    # As if a later holder had acquired the shard while this one was paused.
    with sqlite3.connect(tmp_path / "counters.db") as db:
        db.execute("INSERT INTO fence SELECT shard, epoch + 1000 FROM fence")
    assert count(addresses[other], "pears", {"Shardwright-Forwarded": "1"}) is None


def test_tenants_move_between_databases_and_lose_no_write(
    shardwright_controller, spawn, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    script = ROOT / "examples/move_tenants.py"
    example = runpy.run_path(str(script))
    endpoint = shardwright_controller.endpoint
    (tmp_path / "today.json").write_text('{"shards": ["db1", "db1", "db2", "db2"]}')
    cli(
        [endpoint],
        *["map", "create", "tenants", "--mode", "durable", "--from", "today.json"],
    )
    tenants = shardwright_controller.client.map("tenants")
    for tenant, group in enumerate(tenants.query().shards):
        example["set_serving"](group, tenant, True)
    mover = spawn(sys.executable, script, SHARDWRIGHT_ENDPOINTS=endpoint)
    written, done = [[] for _ in range(4)], Event()

    def keep_writing(tenant):
        while not done.wait(0.02):
            text = f"note {len(written[tenant])}"
            if example["write"](router.route_shard(tenant).holder, tenant, text):
                written[tenant].append(text)

    with tenants.router() as router, ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(keep_writing, tenant) for tenant in range(4)]
        try:
            for change in (
                lambda: tenants.join({"db3": []}),
                lambda: tenants.leave("db1"),
            ):
                before = [len(it) for it in written]
                change()
                mover.kill()
                mover.start()
                tenants.settled(120)
                for notes, had in zip(written, before, strict=True):
                    eventually(lambda notes=notes, had=had: len(notes) > had + 5)
        finally:
            done.set()
        for writer in writers:
            writer.result()

    holders = tenants.status().holders
    assert set(holders) == {"db2", "db3"}
    for group in ("db1", "db2", "db3"):
        with example["transaction"](group) as db:
            stored = db.execute("SELECT tenant, text FROM notes ORDER BY tenant, id")
            own = (tenant for tenant in range(4) if holders[tenant] == group)
            assert stored.fetchall() == [(t, text) for t in own for text in written[t]]
