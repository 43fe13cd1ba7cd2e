"""Checks the database that examples/worker.py left, and that its fence stops a late write.

Given a worker's name too, it only tells whether that worker has written yet.
"""

import runpy
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[3] / "examples" / "worker.py"


def main(database: str, writer: str | None = None) -> None:
    late = runpy.run_path(str(EXAMPLE))["Worker"]("late", database)
    query = "SELECT epoch, worker FROM ticks WHERE shard = 7 ORDER BY rowid"
    before = late.database.execute(query).fetchall()
    if writer:
        sys.exit(all(worker != writer for _, worker in before))
    epochs = [epoch for epoch, _ in before]
    if epochs != sorted(epochs) or {worker for _, worker in before} != {"a", "b"}:
        sys.exit(f"shard 7 did not pass between the workers in epoch order: {before}")
    late.write(7, epochs[0])
    if late.database.execute(query).fetchall() != before:
        sys.exit("a write at an old epoch got through")


if __name__ == "__main__":
    main(*sys.argv[1:])
