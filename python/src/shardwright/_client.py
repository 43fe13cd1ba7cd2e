"""Changes and reads a controller's maps."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal
from urllib.parse import quote

from ._connections import Stream
from ._errors import Error
from ._model import (
    Config,
    Event,
    Failing,
    Group,
    GroupStatus,
    MapInfo,
    Outcome,
    Permit,
    Route,
    Rule,
    Status,
    parse,
    parse_with_moves,
)
from ._router import Router
from ._transport import FilePath, Transport


class Client:
    """A client of one controller. Any number of threads may share it.

    Each endpoint is a node's "HOST:PORT". A call tries them in turn for up to `timeout`
    seconds, and a change runs at most once however often it is tried. A `token_file` is
    read again whenever the controller refuses the token.
    """

    def __init__(
        self,
        endpoints: str | Iterable[str],
        *,
        timeout: float = 10.0,
        token: str | None = None,
        token_file: FilePath | None = None,
        tls_ca: FilePath | None = None,
    ) -> None:
        each = _listed(endpoints)
        self._transport = Transport(each, timeout, token, token_file, tls_ca)

    def map(self, name: str) -> "Map":
        """A handle on a map. This sends no request."""
        return Map(self._transport, name)

    def create_map(
        self,
        /,
        name: str,
        shards: int = 0,
        mode: Literal["table", "leased", "durable"] = "table",
        **settings: int | str,
    ) -> MapInfo:
        """Creates a map. `settings` are those of `MapInfo`, such as `lease_ms`.

        With `named=True` it starts with no shards: see `Map.add_shards`.
        """
        body = {"name": name, "shards": shards, "mode": mode, **settings}
        reply = self._transport.call("POST", "maps", body, exactly_once=True)
        return parse(MapInfo, reply)

    def maps(self) -> list[MapInfo]:
        """The maps that the token may read."""
        return [
            parse(MapInfo, it) for it in self._transport.call("GET", "maps")["maps"]
        ]

    def close(self) -> None:
        """Closes its connections. A later call opens new ones."""
        self._transport.close()


def _listed(items: str | Iterable[str]) -> list[str]:
    """One text is a list with commas, and never a list of its letters."""
    if isinstance(items, str):
        return [item.strip() for item in items.split(",") if item.strip()]
    return list(items)


class Map:
    """One map, from `Client.map`.

    Each change takes these options: `dry_run=True` only plans it, `if_version` and
    `if_generation` refuse it if the map has changed, and `reason` goes in the history.
    """

    def __init__(self, transport: Transport, name: str) -> None:
        self.name = name
        self._transport = transport
        self._path = f"maps/{quote(name, safe='')}"

    def join(
        self, /, groups: Mapping[str, Group | Sequence[str]], **options: int | str
    ) -> Outcome:
        """Adds groups, each a `Group` or a list of servers, and rebalances once."""
        body: dict[str, dict[str, Any]] = {}
        for name, it in groups.items():
            group = it if isinstance(it, Group) else Group(it)
            body[name] = {"servers": _listed(group.servers), "weight": group.weight}
            body[name] |= {"zone": group.zone} if group.zone else {}
            body[name] |= {"labels": dict(group.labels)} if group.labels else {}
        return self.apply([{"join": {"groups": body}}], **options)

    def leave(self, /, groups: str | Iterable[str], **options: int | str) -> Outcome:
        """Removes groups, and rebalances once."""
        return self.apply([{"leave": {"groups": _listed(groups)}}], **options)

    def move(
        self,
        /,
        shard: int | str,
        group: str,
        *,
        pin: bool = False,
        **options: int | str,
    ) -> Outcome:
        """Reassigns a shard, by number or name. With `pin`, it stays there."""
        change = {"shard": shard, "group": group, "pin": pin}
        return self.apply([{"move": change}], **options)

    def update(
        self,
        /,
        group: str,
        *,
        weight: int | None = None,
        servers: Sequence[str] | None = None,
        zone: str | None = None,
        labels: Mapping[str, str] | None = None,
        **options: int | str,
    ) -> Outcome:
        """Changes a group's weight, servers, zone or labels.

        Weight 0 drains it. A label with an empty value is removed.
        """
        listed = None if servers is None else _listed(servers)
        change: dict[str, Any] = {"group": group, "weight": weight, "servers": listed}
        change |= {"labels": dict(labels)} if labels else {}
        change |= {} if zone is None else {"zone": zone}
        return self.apply([{"update": change}], **options)

    def add_shards(
        self,
        /,
        names: str | Iterable[str],
        *,
        group: str | None = None,
        **options: int | str,
    ) -> Outcome:
        """Adds shards to a named map: on `group`, or wherever there is most room."""
        return self.apply(
            [{"shards": {"add": _listed(names), "group": group}}], **options
        )

    def remove_shards(
        self, /, names: str | Iterable[str], **options: int | str
    ) -> Outcome:
        """Removes shards from a named map. A durable one needs `accept_data_loss=True`."""
        return self.apply([{"shards": {"remove": _listed(names)}}], **options)

    def add_rule(
        self,
        /,
        name: str,
        shards: str | Iterable[int | str],
        *,
        require: Mapping[str, str] | None = None,
        apart: bool = False,
        prefer: bool = False,
        **options: int | str,
    ) -> Outcome:
        """Adds or replaces a rule. `shards` has numbers, ranges, names or prefixes."""
        items = _listed(shards if isinstance(shards, str) else map(str, shards))
        rule = {"shards": items, "apart": apart, "prefer": prefer}
        rules = {name: rule | {"require": dict(require or {})}}
        return self.apply([{"rules": {"add": rules}}], **options)

    def remove_rule(self, /, name: str, **options: int | str) -> Outcome:
        """Removes a rule, and rebalances."""
        return self.apply([{"rules": {"remove": [name]}}], **options)

    def grow(self, /, shards: int, **options: int | str) -> Outcome:
        """Divides each shard, so that there are this many. No key changes group."""
        return self.apply([{"grow": {"shards": shards}}], **options)

    def rebalance(self, /, **options: int | str) -> Outcome:
        """Evens out the map."""
        return self.apply([{"rebalance": {}}], **options)

    def apply(
        self, /, changes: Sequence[Mapping[str, Any]], **options: int | str
    ) -> Outcome:
        """Makes several changes as one version. Each is as in the HTTP API's batch."""
        query = {
            name: str(value).lower() if isinstance(value, bool) else value
            for name, value in options.items()
        }
        reply = self._write("POST", "/batch", {"changes": changes}, query)
        return parse_with_moves(Outcome, reply)

    def query(self, version: int | None = None) -> Config:
        """The config of that version, or else the newest."""
        reply = self._read("/config", version=version)
        groups = {name: parse(Group, it) for name, it in reply["groups"].items()}
        rules = {name: parse(Rule, it) for name, it in reply.get("rules", {}).items()}
        return parse(Config, reply, groups=groups, rules=rules)

    def info(self) -> MapInfo:
        """The map's size, mode and settings."""
        return parse(MapInfo, self._read(""))

    def configure(self, /, **settings: int | str) -> MapInfo:
        """Changes settings, such as `lease_ms` or `paused`."""
        return parse(MapInfo, self._write("PATCH", "", settings))

    def delete(self) -> MapInfo:
        """Deletes the map and its history, unless a worker holds any of its shards."""
        return parse(MapInfo, self._write("DELETE", "", None))

    def status(self) -> Status:
        """The map's health, and how far its holders are from its newest config."""
        reply = self._read("/status")
        groups = [parse(GroupStatus, it) for it in reply["groups"]]
        failing = [parse(Failing, it) for it in reply.get("failing", [])]
        return parse(Status, reply, groups=groups, failing=failing)

    def settled(self, timeout: float | None = None) -> Status:
        """Waits until every shard is served by its target. Raises `TimeoutError`."""
        started = time.monotonic()
        while True:
            try:
                if (status := self.status()).settled:
                    return status
                problem = status.verdict
            except Error as error:
                if not error.is_transient:
                    raise
                problem = error.message
            if timeout is not None and time.monotonic() - started >= timeout:
                raise TimeoutError(f"map {self.name} has not settled. {problem}")
            time.sleep(0.05)

    def retry(self, shard: int | str) -> bool:
        """Forgets a shard's failures. Tells whether it was parked until now."""
        return bool(self._write("POST", "/retry", {"shard": shard})["was_parked"])

    def permit(self, group: str, *, timeout: float = 600.0) -> Permit:
        """Asks whether `group` may restart now, and still leave each shard a ready copy.

        The permit ends when the group is ready again, or after `timeout` seconds.
        """
        return self._permit(group, {"timeout_ms": max(round(timeout * 1000), 1)})

    def cancel_permit(self, group: str) -> None:
        """Gives back the permit of a group that is not going to restart after all."""
        self._permit(group, {"cancel": True})

    def _permit(self, group: str, body: object) -> Permit:
        route = f"/groups/{quote(group, safe='')}/permit"
        return parse(Permit, self._write("POST", route, body))

    def report_loads(self, loads: Mapping[int, int] | Mapping[str, int]) -> list[str]:
        """Reports a rate for each shard, by number or name. Gives those that are unknown."""
        reply = self._transport.call(
            "POST", f"{self._path}/loads", {"loads": dict(loads)}
        )
        return list(reply["ignored"])

    def locate(self, key: str) -> Route:
        """Asks where a key is served. A `Router` knows without asking."""
        return parse(Route, self._read("/locate", key=key))

    def watch(self, after: int | None = None, generation: int | None = None) -> "Watch":
        """Follows the versions after `after`, or after the newest.

        Give the `generation` that you saved with `after`, to get `version_conflict` if
        the map has been restored or recreated since.
        """
        info = self.info()
        after = info.version if after is None else after
        return Watch(self._transport, self._path, after, generation or info.generation)

    def router(self) -> Router:
        """Loads the map's routes, and keeps them up to date until it is closed."""
        return Router(self._transport, self._path)

    def _read(self, route: str, **query: object) -> Any:
        return self._transport.call("GET", self._path + route, query=query)

    def _write(
        self, method: str, route: str, body: object, query: dict[str, Any] | None = None
    ) -> Any:
        path = self._path + route
        return self._transport.call(method, path, body, query, exactly_once=True)


class Watch:
    """An event for each version, in order and with no gap, across elections too."""

    def __init__(self, transport: Transport, path: str, after: int, generation: int):
        self._transport = transport
        self._path = f"{path}/watch"
        self._position = {"after": after, "generation": generation}
        self._is_closed = False
        self._stream: Stream | None = self._open()

    def __iter__(self) -> "Watch":
        return self

    def __next__(self) -> Event:
        while stream := self._stream or self._reopen():
            if (event := stream.next()) is not None:
                self._position["after"] = event["version"]
                return parse_with_moves(Event, event)
            self._transport.avoid(stream.node)
            self._stream = None
        raise StopIteration

    def close(self) -> None:
        """Ends the iteration. Any thread may call this."""
        self._is_closed = True
        if stream := self._stream:
            stream.interrupt()

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Stream:
        stream: Stream = self._transport.call(
            "GET", self._path, query=self._position, stream=True
        )
        return stream

    def _reopen(self) -> Stream | None:
        while not self._is_closed and self._stream is None:
            time.sleep(0.05)
            try:
                self._stream = self._open()
            except Error as error:
                if not self._transport.may_pass(error):
                    raise
        return None if self._is_closed else self._stream
