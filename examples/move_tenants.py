"""Moves tenants between SQL databases while clients write, by following `orders`.

    echo '{"shards": ["db1", "db1", "db2", "db2"]}' > today.json
    shardwright map create tenants --mode durable --from today.json
    python3 examples/move_tenants.py &
    shardwright join db3 --map tenants --wait

Each shard is one tenant, and each group is the SQLite file of its name, whose table
`tenants` says which it serves. A client finds the holder in the map's routes, and calls
`write`. Every step here is safe to repeat.
Run one copy of this script at a time.
"""

import json
import sqlite3
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

SCHEMA = """
    CREATE TABLE IF NOT EXISTS tenants (tenant INTEGER PRIMARY KEY, serving INTEGER);
    CREATE TABLE IF NOT EXISTS notes (
        tenant INTEGER, id INTEGER, text TEXT, PRIMARY KEY (tenant, id));
"""


@contextmanager
def transaction(group: str) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(f"{group}.db", timeout=60)) as db:
        db.executescript(SCHEMA)
        with db:
            db.execute("BEGIN IMMEDIATE")
            yield db


def write(group: str, tenant: int, text: str) -> bool:
    """A client's write. If it is refused, look the tenant up again, and retry."""
    with transaction(group) as db:
        # In the write's own transaction, so a stale route can do no harm.
        query = "SELECT 1 FROM tenants WHERE tenant = ? AND serving"
        if db.execute(query, (tenant,)).fetchone() is None:
            return False
        db.execute(
            "INSERT INTO notes VALUES (?, ?, ?)", (tenant, last(db, tenant) + 1, text)
        )
        return True


def last(db: sqlite3.Connection, tenant: int) -> int:
    query = "SELECT max(id) FROM notes WHERE tenant = ?"
    return db.execute(query, (tenant,)).fetchone()[0] or 0


def set_serving(group: str, tenant: int, serving: bool) -> None:
    with transaction(group) as db:
        db.execute("REPLACE INTO tenants VALUES (?, ?)", (tenant, serving))


def copy(tenant: int, source: str, target: str) -> None:
    """Copies the notes that the target lacks. They are only ever added, in id order."""
    with transaction(target) as db:
        copied = last(db, tenant)
    with transaction(source) as db:
        query = "SELECT * FROM notes WHERE tenant = ? AND id > ?"
        rows = db.execute(query, (tenant, copied)).fetchall()
    with transaction(target) as db:
        db.executemany("INSERT INTO notes VALUES (?, ?, ?)", rows)


def carry_out(order: dict[str, Any]) -> None:
    tenant, group, peer = order["shard"], order["group"], order["peer"]
    match order["step"]:
        case "prepare":
            if peer:  # The bulk of the data, while the holder still takes writes.
                copy(tenant, peer, group)
        case "release":
            set_serving(group, tenant, False)
            if peer:  # Only what was written since.
                copy(tenant, group, peer)
        case "acquire":
            set_serving(group, tenant, True)
        case "drop":
            with transaction(group) as db:
                db.execute("DELETE FROM notes WHERE tenant = ?", (tenant,))
                db.execute("DELETE FROM tenants WHERE tenant = ?", (tenant,))
        case step:
            raise ValueError(f"this script does not know the step {step}")


def shardwright(*words: object) -> Any:
    command = ["shardwright", *map(str, words), "--map", "tenants", "--json"]
    return json.loads(
        subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    )


def main() -> None:
    while True:
        for order in shardwright("orders", "--wait")["orders"]:
            ack = ["ack", order["shard"], order["step"], "--epoch", order["epoch"]]
            try:
                carry_out(order)
            except (sqlite3.Error, ValueError) as error:
                ack.append(f"--failed={error}")
            shardwright(*ack)


if __name__ == "__main__":
    main()
