"""Real processes, and a proxy that loses replies."""

import json
import os
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

ROOT = Path(__file__).parents[2]
BINARY = Path(os.environ.get("SHARDWRIGHT_BINARY", ROOT / "target/debug/shardwright"))
# It only turns a hang into a failure.
PATIENCE = 120
_ports = count(13000 + os.getpid() % 150 * 100)


def free_address():
    """Below the range that the system hands out, so nothing takes it meanwhile."""
    for port in _ports:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return f"127.0.0.1:{port}"


def eventually(probe):
    deadline = time.monotonic() + PATIENCE
    while not (found := probe()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return found


class Process:
    def __init__(self, directory, *words, **variables):
        self.words = [str(word) for word in words]
        self.directory = directory
        path = f"{BINARY.parent}:{os.environ['PATH']}"
        self.environment = os.environ | {"PATH": path} | variables
        self.start()

    def start(self):
        self.child = subprocess.Popen(
            self.words, cwd=self.directory, env=self.environment, start_new_session=True
        )

    def signal(self, number):
        self.child.send_signal(number)

    def kill(self):
        self.child.kill()
        self.child.wait()

    def close(self):
        """Kills it, with any command that it is waiting for."""
        if self.child.poll() is None:
            os.killpg(self.child.pid, signal.SIGKILL)
        self.child.wait()

    def terminate(self):
        self.signal(signal.SIGTERM)
        assert self.child.wait(PATIENCE) == 0


def cli(endpoints, *words):
    command = [BINARY, *words, "--json", "--endpoints", ",".join(endpoints)]
    return json.loads(
        subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    )


class LossyProxy:
    """Passes every request on. It cuts the connection in place of some replies."""

    def __init__(self, target):
        self.address = free_address()
        self.lose = lambda: False
        self.lost = 0
        self._target = _split(target)
        self._listener = socket.create_server(_split(self.address))
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection(self._target)
                except OSError:
                    client.close()
                    continue
                for ends in ((client, server, False), (server, client, True)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, carries_replies):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                if carries_replies and self.lose():
                    self.lost += 1
                    break
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()


def _split(address):
    host, port = address.split(":")
    return host, int(port)
