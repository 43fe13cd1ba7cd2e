// The parts of the HTTP API that the dashboard reads, and what it draws from them.

type Holder = string | null;
/** In a named map. Null is a number that is not in use. */
type Names = (string | null)[];

interface MapInfo {
  name: string;
  shards: number;
  mode: "table" | "leased" | "durable";
  version: number;
  oldest_version: number;
  generation: number;
  revision: number;
  paused: boolean;
  standbys?: number;
  /** For each version that grew it, how many shards it had before. */
  grown_from?: Record<string, number>;
}

interface MapSummary extends MapInfo {
  healthy: boolean;
  verdict: string;
  group_count: number;
  store_groups: StoreGroup[];
}

interface StoreGroup {
  name: string;
  health: GroupStatus["health"];
  shards: number;
  nodes: (Disk & { id: number; redis: string; leader: boolean; up: boolean })[];
  archive: Archive | null;
}

interface Disk {
  disk_nearly_full: boolean;
  repaired_at_ms: number | null;
}

interface Archive {
  window: { from_ms: number; to_ms: number }[];
  problem: string;
}

interface Problem {
  map: string | null;
  unhealthy: boolean;
  text: string;
  age_ms: number;
  advice: string;
  command: string;
}

interface Overview {
  healthy: boolean;
  controller: Cluster | null;
  maps: MapSummary[];
  problems: Problem[];
}

type Labels = Record<string, string>;

interface Rule {
  shards: string[];
  require?: Labels;
  apart?: boolean;
  prefer?: boolean;
}

interface Config {
  version: number;
  shards: Holder[];
  groups: Record<string, { servers: string[]; weight: number; zone?: string; labels?: Labels }>;
  rules?: Record<string, Rule>;
  pins: number[];
  standbys?: string[][];
  names?: Names;
}

interface Delta {
  moves: { shard: number; from: Holder; to: Holder }[];
  joined: Config["groups"];
  updated: Config["groups"];
  left: string[];
  pinned: number[];
  unpinned: number[];
  standbys?: { shard: number; to: string[] }[];
  added?: Record<number, string>;
  removed?: Record<number, string>;
  names?: Record<number, string>;
  growth?: { from: number; to: number };
  rules?: Config["rules"];
  removed_rules?: string[];
}

interface LoadChange {
  before: number;
  after: number;
}

interface Plan extends Delta {
  changed: boolean;
  loads?: Record<string, LoadChange>;
  warnings?: string[];
}

interface HolderChange {
  unix_millis: number;
  group: Holder;
  epoch: number;
  cause: string;
}

interface Version extends Delta {
  version: number;
  unix_millis: number;
  actor: string;
  reason: string;
}

interface HistoryPage {
  events: Version[];
  next: number | null;
  holders?: HolderChange[];
}

interface GroupStatus {
  name: string;
  servers: string[];
  weight: number;
  place: "joined" | "leaving" | "left";
  health: "unattached" | "up" | "restarting" | "silent";
  contact: "none" | "live" | "unheard" | "lost";
  on_probation?: boolean;
  target: number;
  held: number;
  zone?: string;
  away?: boolean;
  standbys?: number;
  ready_standbys?: number;
  load?: number;
  load_share?: number;
  /** Whatever the group's process published. A store group gives `keys` and `bytes`. */
  report: { keys?: unknown; bytes?: unknown; proxy?: { upstream?: unknown; outage?: unknown } } | null;
}

interface Handoff {
  shard: number;
  from: Holder;
  to: Holder;
  step: string | null;
  epoch: number;
  age_ms: number;
  waits_for: string;
  error: string | null;
  stuck?: boolean;
}

interface Status extends MapInfo {
  verdict: string;
  healthy: boolean;
  holders: Holder[];
  unsettled: number[];
  groups: GroupStatus[];
  handoffs: Handoff[];
  in_flight: number;
  names?: Names;
  ready_standbys?: string[][];
  busiest?: { shard: number; group: Holder; load: number; hot: boolean }[];
  loads?: number[];
  failing: { shard: number; group: Holder; error: string; parked: boolean; retry_in_ms: number | null }[];
}

interface Cluster {
  leader: number | null;
  members: (Disk & { id: number; address: string; voter: boolean; reachable: boolean | null })[];
  archive: Archive | null;
}

type Mood = "good" | "warn" | "bad" | "quiet";

/** What the address names. `map` is empty for the whole cluster. */
interface Place {
  map: string;
  version: string | null;
  shard: string | null;
  group: string | null;
  colour: string | null;
  preview: string | null;
}

/** A map as it is. */
interface Live {
  status: Status;
  config: Config;
  /** By `performance.now()`. */
  fetchedAt: number;
}

interface GridView {
  group: string | null;
  byLoad: boolean;
}

/** What the grid and the table of groups show: the map now, at some version, or after a plan. */
interface Scene {
  title: string;
  /** Empty when it is live. */
  note: string;
  holders: Holder[];
  /** The marked shards, each with the other end of its move. */
  moving: Map<number, Holder>;
  pins: Set<number>;
  /** Each failing shard's error. */
  failing: Map<number, string>;
  standbys?: string[][];
  loads?: number[];
  names?: Names;
  groups: GroupRow[];
  rules?: Config["rules"];
}

interface GroupRow {
  name: string;
  servers: string[];
  weight: number;
  zone?: string;
  labels?: Labels;
  /** Its number of shards on either side of the change. */
  before: number;
  after: number;
  status?: GroupStatus;
  loadChange?: LoadChange;
}
