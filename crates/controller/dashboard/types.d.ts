// The parts of the HTTP API that the dashboard reads, and what it draws from them.

type Holder = string | null;
/** In a named map. Null is a number that is not in use. */
type Names = (string | null)[];

interface MapInfo {
  name: string;
  shards: number;
  mode: "table" | "leased" | "durable";
  version: number;
  generation: number;
  revision: number;
  paused: boolean;
  named?: boolean;
}

interface Config {
  version: number;
  shards: Holder[];
  groups: Record<string, { servers: string[]; weight: number }>;
  pins: number[];
  names?: Names;
}

interface Delta {
  moves: { shard: number; from: Holder; to: Holder }[];
  joined: Config["groups"];
  updated: Config["groups"];
  left: string[];
  pinned: number[];
  unpinned: number[];
  standbys?: { shard: number }[];
  added?: Record<number, string>;
  removed?: Record<number, string>;
  names?: Record<number, string>;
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
}

interface GroupStatus {
  name: string;
  servers: string[];
  weight: number;
  place: "joined" | "leaving" | "left";
  health: "unattached" | "up" | "restarting" | "silent";
  target: number;
  held: number;
  zone?: string;
  standbys?: number;
  ready_standbys?: number;
  load?: number;
  load_share?: number;
  /** Whatever the group's process published. A store group gives `keys` and `bytes`. */
  report: { keys?: unknown; bytes?: unknown } | null;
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
}

interface Cluster {
  leader: number | null;
  members: { id: number; address: string; voter: boolean; reachable: boolean | null; lag: number | null }[];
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
  names?: Names;
  groups: GroupRow[];
}

interface GroupRow {
  name: string;
  servers: string[];
  weight: number;
  /** Its number of shards on either side of the change. */
  before: number;
  after: number;
  status?: GroupStatus;
}
