"""Sends calls to the controller, and tries one node after another until one answers.

Every attempt at a write has the same idempotency key, so the write runs at most once.
"""

import json
import random
import ssl
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from http.client import HTTPException
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from ._connections import Node, Stream, refusal, scheme
from ._errors import Error

_ATTEMPT_SECONDS = 3.0
# These are refused before the log, so they say nothing of an earlier attempt.
_BEFORE_THE_LOG = ("unauthenticated", "forbidden", "too_large")

FilePath = str | PathLike[str]


class Transport:
    def __init__(
        self,
        endpoints: Iterable[str],
        timeout: float,
        token: str | None,
        token_file: FilePath | None,
        tls_ca: FilePath | None,
    ) -> None:
        given = [it.strip() for it in endpoints if it.strip()]
        schemes = {scheme(it) for it in given}
        if schemes >= {"http", "https"}:
            raise Error("invalid", "some endpoints are https, and others http")
        # It holds for every node, so that the token never goes out in plain text.
        wants_tls = tls_ca or "https" in schemes
        try:
            tls = (
                ssl.create_default_context(cafile=tls_ca or None) if wants_tls else None
            )
        except OSError as error:
            raise Error("invalid", f"cannot use {tls_ca} for TLS: {error}") from None
        self._nodes = [Node(it, tls) for it in given]
        if not self._nodes:
            raise Error("invalid", "no endpoint was given")
        self.timeout = timeout
        self._current = self._nodes[0]
        self._token_file = token_file
        self._token = _checked(token) if token else None
        self._reload_token()

    def may_pass(self, error: Error) -> bool:
        """Whether something that runs for ever should try again after `error`."""
        can_rotate = error.code == "unauthenticated" and self._token_file is not None
        return error.is_transient or can_rotate

    def call(
        self,
        method: str,
        path: str,
        body: object = None,
        query: dict[str, Any] | None = None,
        *,
        exactly_once: bool = False,
        attempt_timeout: float = _ATTEMPT_SECONDS,
        timeout: float | None = None,
        stream: bool = False,
    ) -> Any:
        """The reply's JSON or, with `stream`, a `Stream`."""
        given = {key: it for key, it in (query or {}).items() if it is not None}
        target = f"/v1/{path}" + (f"?{urlencode(given)}" if given else "")
        data = None if body is None else json.dumps(body).encode()
        headers = {"Idempotency-Key": uuid.uuid4().hex} if exactly_once else {}
        deadline = time.monotonic() + (timeout or self.timeout)
        in_doubt = None
        failures = 0
        while True:
            node, token = self._current, self._token
            if token:
                headers["Authorization"] = f"Bearer {token}"
            limit = max(min(attempt_timeout, deadline - time.monotonic()), 0.05)
            try:
                return self._attempt(node, method, target, data, headers, limit, stream)
            except Error as caught:
                error = caught
            if error.code == "unauthenticated" and self._token_file is not None:
                with suppress(Error):
                    self._reload_token()
                if self._token != token:
                    continue
                # Another node may have read the new tokens already.
                self.avoid(node)
            if not error.is_transient:
                raise (error.code in _BEFORE_THE_LOG and in_doubt or error) from None
            if error.is_outcome_unknown:
                in_doubt = error
            if isinstance(error.__cause__, TimeoutError):
                attempt_timeout *= 2
                node.close()
            self.avoid(node)
            failures += 1
            if failures % len(self._nodes) == 0:
                time.sleep(min(0.02 * failures, 0.2) * random.uniform(0.5, 1))
            if time.monotonic() >= deadline:
                raise (in_doubt or error) from None

    def avoid(self, node: Node) -> None:
        if self._current is node:
            following = (self._nodes.index(node) + 1) % len(self._nodes)
            self._current = self._nodes[following]

    def close(self) -> None:
        for node in self._nodes:
            node.close()

    def _attempt(
        self,
        node: Node,
        method: str,
        target: str,
        data: bytes | None,
        headers: dict[str, str],
        timeout: float,
        stream: bool,
    ) -> Any:
        writes = method != "GET"
        try:
            connection = node.connect(timeout)
        except OSError as cause:
            problem = f"cannot reach {node.endpoint}: {cause}"
            advice = "start a controller, or check the endpoints"
            raise Error("unavailable", problem, advice) from cause
        try:
            connection.sock.settimeout(timeout)
            with node.waiting_on(connection.sock):
                connection.request(method, target, data, headers)
                reply = connection.getresponse()
                if stream and reply.status == 200:
                    return Stream(node, connection, reply)
                body = reply.read()
            answer = json.loads(body) if reply.status == 200 else None
        except (OSError, HTTPException, ValueError) as cause:
            connection.close()
            problem = f"no answer from {node.endpoint}: {cause!r}"
            raise Error("unknown" if writes else "unavailable", problem) from cause
        node.keep(connection)
        if reply.status != 200:
            raise refusal(node, reply.status, body, writes)
        return answer

    def _reload_token(self) -> None:
        if self._token_file is not None:
            try:
                text = Path(self._token_file).read_text("utf-8-sig")
                self._token = _checked(text.strip().partition("\n")[0])
            except (OSError, UnicodeError) as error:
                problem = f"cannot read a token from {self._token_file}: {error}"
                raise Error("invalid", problem) from None


def _checked(token: str) -> str:
    token = token.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise Error("invalid", "a token must be printable ASCII, and not empty")
    return token
