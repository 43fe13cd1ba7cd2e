"""A real controller for your own tests. With pytest, use `shardwright_controller`."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from ._client import Client

__all__ = ["Controller"]

_START_SECONDS = 60.0


class Controller:
    """One node on loopback, with its data in a temporary directory.

    It runs `binary`, or else $SHARDWRIGHT_BINARY, or else `shardwright` on the PATH.
    """

    def __init__(self, binary: str | None = None) -> None:
        wanted = binary or os.environ.get("SHARDWRIGHT_BINARY") or "shardwright"
        if (program := shutil.which(wanted)) is None:
            advice = "install it, or set SHARDWRIGHT_BINARY"
            raise FileNotFoundError(f"there is no program {wanted}; {advice}")
        self._directory = tempfile.TemporaryDirectory(prefix="shardwright-")
        log = Path(self._directory.name, "log")
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [
                    os.path.abspath(program),
                    "controller",
                    "--json",
                    "--listen=127.0.0.1:0",
                ],
                cwd=self._directory.name,
                env={k: v for k, v in os.environ.items() if "SHARDWRIGHT_" not in k},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            self.endpoint = self._read_address(log)
            """Its "HOST:PORT"."""
            self.client = Client([self.endpoint])
            self.client.maps()
        except BaseException:
            self.stop()
            raise

    def _read_address(self, log: Path) -> str:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            for line in log.read_text().splitlines(keepends=True):
                if '"address"' in line and line.endswith("\n"):
                    return str(json.loads(line)["fields"]["address"])
            time.sleep(0.01)
        raise RuntimeError(f"the controller did not start: {log.read_text()}")

    def stop(self) -> None:
        """Kills it, and deletes its data."""
        self._process.kill()
        self._process.wait()
        self._directory.cleanup()

    def __enter__(self) -> "Controller":
        return self

    def __exit__(self, *_: object) -> None:
        self.client.close()
        self.stop()
