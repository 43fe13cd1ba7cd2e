import os

import pytest
from support import BINARY, Process

os.environ["SHARDWRIGHT_BINARY"] = str(BINARY)


@pytest.fixture
def spawn(tmp_path):
    """Starts processes in a directory of the test's own, and kills them at its end."""
    started = []

    def start(*words, **variables):
        started.append(Process(tmp_path, *words, **variables))
        return started[-1]

    yield start
    for process in reversed(started):
        process.close()


@pytest.fixture
def jobs(shardwright_controller):
    shardwright_controller.client.create_map("jobs", 2, "leased")
    return shardwright_controller.client.map("jobs")
