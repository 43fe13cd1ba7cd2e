"""The controller's replies, as types. A field of a later release is ignored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Group:
    """An owner of shards: where to reach it, and how large a share it gets."""

    servers: Sequence[str] = ()
    weight: int = 1
    zone: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Rule:
    """Where some shards may go. It binds their primaries and their standbys."""

    shards: Sequence[str]
    require: Mapping[str, str] = field(default_factory=dict)
    apart: bool = False
    prefer: bool = False


@dataclass(frozen=True, slots=True)
class Growth:
    """A map's change from `before` shards to `after`, which is a multiple of that."""

    before: int
    after: int

    def children(self, parent: int) -> range:
        """The shards that `parent` becomes."""
        factor = self.after // self.before
        return range(parent * factor, (parent + 1) * factor)


@dataclass(frozen=True, slots=True)
class MapInfo:
    """A map and its settings."""

    name: str
    shards: int
    mode: str
    version: int
    generation: int
    id: int
    lease_ms: int
    grace_ms: int
    release_timeout_ms: int
    min_groups: int
    max_handoffs: int
    paused: bool
    keep_serving: bool = False
    standbys: int = 0
    named: bool = False
    balance: str = "count"
    min_load: int | None = None
    load_window_ms: int | None = None


@dataclass(frozen=True, slots=True)
class Config:
    """One version of a map. `shards` has the group that each is assigned to."""

    version: int
    generation: int
    shards: list[str | None]
    groups: dict[str, Group]
    pins: list[int]
    standbys: Sequence[list[str]] = ()
    """Each shard's standbys, in a map that has any."""
    names: list[str | None] | None = None
    """Each shard's name, in a named map. `None` is a number that is not in use."""
    rules: Mapping[str, Rule] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Move:
    """A shard whose target has changed."""

    shard: int
    source: str | None
    target: str | None
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Outcome:
    """What a change did, or in a dry run would do."""

    version: int
    generation: int
    changed: bool
    moves: list[Move]
    ignored: list[str]
    added: Sequence[str] = ()
    removed: Sequence[str] = ()
    warnings: Sequence[str] = ()
    loads: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """By group, "before" and "after", if the change was planned by load."""
    growth: Growth | None = None


@dataclass(frozen=True, slots=True)
class Event:
    """How one version came from the one before."""

    version: int
    generation: int
    unix_millis: int
    actor: str
    reason: str
    moves: list[Move]
    added: Sequence[str] = ()
    removed: Sequence[str] = ()
    growth: Growth | None = None


@dataclass(frozen=True, slots=True)
class GroupStatus:
    """One group's part in a map. `target` and `held` count shards."""

    name: str
    servers: list[str]
    weight: int
    place: str
    health: str
    target: int
    held: int
    report: Any
    last_heard_ms: int | None = None
    zone: str | None = None
    standbys: int = 0
    ready_standbys: int = 0
    load: int | None = None
    load_share: int | None = None


@dataclass(frozen=True, slots=True)
class Failing:
    """A shard that is failing, or is parked because it has failed everywhere."""

    shard: int
    group: str | None
    error: str
    parked: bool


@dataclass(frozen=True, slots=True)
class Status:
    """A map's health, and how far its holders are from its newest config."""

    version: int
    settled: bool
    verdict: str
    holders: list[str | None]
    unsettled: list[int]
    groups: list[GroupStatus]
    failing: list[Failing]
    healthy: bool = False
    short: Sequence[int] = ()
    """The shards that have fewer ready copies than they should."""
    one_zone: Sequence[int] = ()
    """The shards that have all their ready copies in one zone."""
    names: list[str | None] | None = None


@dataclass(frozen=True, slots=True)
class Permit:
    """Whether a group may restart now. It is true only if the group may."""

    granted: bool
    verdict: str
    shards: list[int]
    """Those that would be left with no ready copy."""

    def __bool__(self) -> bool:
        return self.granted


@dataclass(frozen=True, slots=True)
class Standby:
    """A group with a copy of a shard that has caught up with the holder's."""

    group: str
    zone: str | None
    servers: Sequence[str]


@dataclass(frozen=True, slots=True)
class Route:
    """Where a shard is served. `epoch` is the holder's, and 0 in a table map."""

    shard: int
    holder: str | None
    epoch: int
    servers: Sequence[str]
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Order:
    """One step of a hand-off, or an order to follow, for a service to carry out."""

    group: str
    shard: int
    epoch: int
    """The hand-off's epoch. After an acquire it is this worker's fencing token."""
    step: str
    peer: str | None = None
    """The other group of the hand-off, if there is one, or the primary to follow."""
    servers: Sequence[str] = ()
    """That group's addresses."""
    held_epoch: int | None = None
    """In a release: fence your last writes with this. `epoch` is the next holder's."""
    name: str | None = None
    """The shard's name, in a named map."""
    shards: int | None = None
    """How many shards the map has, unless it is named."""
    parent: int | None = None
    """The shard that this one was part of, in its first orders after a growth."""


def parse(kind: type[_T], json: dict[str, Any], **parsed: Any) -> _T:
    """A `kind` from those of its fields that `json` has, and from `parsed`."""
    names = (it.name for it in fields(kind))  # type: ignore[arg-type]
    return kind(**{name: json[name] for name in names if name in json} | parsed)


def parse_with_moves(kind: type[_T], json: dict[str, Any]) -> _T:
    added, removed = json.get("added", {}), json.get("removed", {})
    names = json.get("names", {}) | removed | added
    moves = [
        Move(it["shard"], it["from"], it["to"], names.get(str(it["shard"])))
        for it in json["moves"]
    ]
    lists = {"added": tuple(added.values()), "removed": tuple(removed.values())}
    growth = (it := json.get("growth")) and Growth(it["from"], it["to"])
    return parse(kind, json, moves=moves, growth=growth, **lists)
