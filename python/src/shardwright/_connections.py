"""HTTP connections to one controller node."""

import json
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from ._errors import Error
from ._forks import after_fork

_CONNECT_SECONDS = 2.0
# The controller closes a connection that is idle for 30 s.
_IDLE_SECONDS = 20.0
_MAX_IDLE = 8
# It sends a stream a comment every 15 s.
_STREAM_SECONDS = 20.0
# A node that calls are waiting on is asked this often whether it is there.
_PING_SECONDS = 1.0
_PING_TIMEOUT_SECONDS = 2.5


def scheme(endpoint: str) -> str:
    """Its scheme in lower case, or nothing."""
    name, separator, _ = endpoint.lower().partition("://")
    if separator and name not in ("http", "https"):
        problem = f"the scheme of {endpoint!r} is neither http nor https"
        raise Error("invalid", problem, "write HOST:PORT or https://HOST:PORT")
    return name if separator else ""


class Node:
    """One endpoint, and its connections."""

    def __init__(self, endpoint: str, tls: ssl.SSLContext | None) -> None:
        try:
            url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
            host, port = (
                url.hostname,
                url.port or (443 if url.scheme == "https" else None),
            )
        except ValueError:
            host = port = None
        if host is None or port is None:
            raise Error("invalid", f"{endpoint!r} is not an address", "write HOST:PORT")
        self.endpoint = endpoint
        self._address = (host, port)
        self._tls = tls
        self._idle: list[tuple[float, HTTPConnection]] = []
        self._start_afresh()
        _nodes.add(self)

    def _start_afresh(self) -> None:
        """Processes that shared a connection would read each other's replies."""
        while self._idle:
            self._idle.pop()[1].close()
        self._lock = threading.Lock()
        self._busy: set[socket.socket] = set()
        self._is_pinged = False

    def connect(self, timeout: float) -> HTTPConnection:
        with self._lock:
            while self._idle:
                since, idle = self._idle.pop()
                if time.monotonic() - since < _IDLE_SECONDS and _is_open(idle.sock):
                    return idle
                idle.close()
        timeout = min(timeout, _CONNECT_SECONDS)
        connection = (
            HTTPSConnection(*self._address, timeout=timeout, context=self._tls)
            if self._tls
            else HTTPConnection(*self._address, timeout=timeout)
        )
        connection.connect()
        return connection

    def keep(self, connection: HTTPConnection) -> None:
        with self._lock:
            if connection.sock is not None and len(self._idle) < _MAX_IDLE:
                return self._idle.append((time.monotonic(), connection))
        connection.close()

    @contextmanager
    def waiting_on(self, sock: socket.socket) -> Iterator[None]:
        with self._lock:
            self._busy.add(sock)
            if not self._is_pinged:
                threading.Thread(
                    target=self._ping, name="shardwright", daemon=True
                ).start()
                self._is_pinged = True
        try:
            yield
        finally:
            with self._lock:
                self._busy.discard(sock)

    def _ping(self) -> None:
        """Ends the calls that wait on a node which has gone silent."""
        while True:
            time.sleep(_PING_SECONDS)
            with self._lock:
                if not self._busy:
                    self._is_pinged = False
                    return
            connection = None
            try:
                connection = self.connect(_PING_TIMEOUT_SECONDS)
                connection.sock.settimeout(_PING_TIMEOUT_SECONDS)
                connection.request("GET", "/healthz")
                connection.getresponse().read()
                self.keep(connection)
            except (OSError, HTTPException) as error:
                if connection is not None:
                    connection.close()
                # Any other failure is an answer, and the calls would have had one too.
                if isinstance(error, TimeoutError):
                    self.close()

    def close(self) -> None:
        """Closes its idle connections, and ends the calls that wait on the others."""
        with self._lock:
            for sock in self._busy:
                _interrupt(sock)
            while self._idle:
                self._idle.pop()[1].close()


_nodes = after_fork(Node._start_afresh)


def _interrupt(sock: socket.socket) -> None:
    """Wakes a thread that is reading. The plain method leaves TLS's state to it."""
    with suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)


def _is_open(sock: socket.socket) -> bool:
    """An idle connection has nothing to read, unless the other end has closed it."""
    sock.settimeout(0)
    with suppress(OSError):
        try:
            sock.recv(1)
        except (BlockingIOError, ssl.SSLWantReadError):
            return True
    return False


def refusal(node: Node, status: int, body: bytes, writes: bool) -> Error:
    try:
        error = json.loads(body)["error"]
        return Error(error["code"], error["message"], error.get("help"))
    except (ValueError, KeyError, TypeError):
        code = "unknown" if writes and status >= 500 else "unavailable"
        problem = f"{node.endpoint} answered {status}, and not as a controller does"
        return Error(code, problem, "check the endpoints")


class Stream:
    """Server-sent events from one node."""

    def __init__(self, node: Node, connection: HTTPConnection, reply: HTTPResponse):
        self.node = node
        self._connection = connection
        self._socket = connection.sock
        self._reply = reply
        self._socket.settimeout(_STREAM_SECONDS)

    def next(self) -> Any:
        """The next event, or None if the stream has ended and should be opened again."""
        with (
            suppress(OSError, HTTPException, ValueError),
            self.node.waiting_on(self._socket),
        ):
            while (line := self._reply.readline()).endswith(b"\n"):
                if line.startswith(b"data:"):
                    event = json.loads(line[5:])
                    if "error" not in event:
                        return event
                    error = refusal(self.node, 0, line[5:], writes=False)
                    # Opening it again reads the token's file, and fails if that is no help.
                    if not error.is_transient and error.code != "unauthenticated":
                        self._close()
                        raise error
        self._close()
        return None

    def interrupt(self) -> None:
        """Makes `next` return None. Any thread may call this."""
        _interrupt(self._socket)

    def _close(self) -> None:
        self._reply.close()
        self._connection.close()
