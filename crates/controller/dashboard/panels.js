// The parts of the page that only show something: the verdict, groups, hand-offs and members.

import { badge, coloured, labelled } from "./badges.js";
import { byId, fill, make, table } from "./dom.js";
import { age, bytes, count, labelOf, number } from "./words.js";

const MAX_ROWS = 100;
const SIGNS = { good: "✓", warn: "◐", bad: "✕", quiet: "○" };

/**
 * @param {keyof typeof SIGNS} mood
 * @param {string} text
 */
function signed(mood, text) {
  return make("span", mood, `${SIGNS[mood]}\u2002${text}`);
}

/**
 * @param {number} total
 * @param {number} shown
 */
function rest(total, shown) {
  return total > shown ? make("p", "quiet", `and ${number(total - shown)} more`) : "";
}

/** @param {Status} status */
export function showStatus(status) {
  const { verdict, mode, shards, version, paused } = status;
  /** @type {[RegExp, keyof typeof SIGNS][]} */
  const moods = [[/^Settled:/, "good"], [/^Empty/, "quiet"]];
  const mood = status.healthy === false ? "bad" : (moods.find(([start]) => start.test(verdict))?.[1] ?? "warn");
  byId("verdict").className = mood;
  fill("verdict", signed(mood, verdict));
  fill("facts", `${count(shards, "shard")} · ${mode} mode · version ${version}${paused ? " · paused" : ""}`);

  const rows = status.handoffs.slice(0, MAX_ROWS).map((it) => [
    labelOf(status, it.shard),
    labelled(it.from),
    labelled(it.to),
    // The one order that is no step of a hand-off is to follow.
    it.step ?? (it.epoch > 0 ? "follow" : "queued"),
    it.epoch > 0 ? age(it.age_ms) : "",
    [it.waits_for, ...(it.error ? [make("div", "", signed("bad", it.error))] : [])],
  ]);
  const queued = status.unsettled.length - status.in_flight;
  byId("handoffs-card").hidden = rows.length === 0;
  fill("handoffs-title", `Hand-offs: ${number(status.in_flight)} in flight, ${number(queued)} queued`);
  fill("handoffs", table(["Shard", "From", "To", "Step", "For", "Waits for"], rows), rest(status.unsettled.length, rows.length));
}

/** @param {GroupStatus} status */
function health({ health, place }) {
  const mood = /** @type {const} */ ({ up: "good", restarting: "warn", silent: "bad", unattached: "quiet" })[health];
  return signed(mood, health + { joined: "", leaving: ", leaving", left: ", not joined" }[place]);
}

/** @param {GroupStatus["report"] | undefined} report */
function size(report) {
  const isStore = typeof report?.keys === "number" && typeof report.bytes === "number";
  return isStore ? `${count(Number(report.keys), "key")}, ${bytes(Number(report.bytes))}` : "";
}

/**
 * Groups that are in trouble or changing come first, so that they are among the rows that are shown.
 * @param {Scene} scene
 * @param {boolean} haveProcesses
 */
export function showGroups({ groups, holders, names }, haveProcesses) {
  const shards = names?.filter(Boolean).length ?? holders.length;
  groups.forEach(({ name }) => badge(name));
  /** @param {GroupRow} group */
  const urgency = ({ status, before, after }) => (status?.health === "silent" ? 2 : Number(before !== after));
  const shown = groups.length > MAX_ROWS ? groups.toSorted((a, b) => urgency(b) - urgency(a)).slice(0, MAX_ROWS) : groups;
  const rows = shown.map(({ name, weight, before, after, servers, status }) => {
    const [share, filled] = [(100 * after) / Math.max(shards, 1), make("i", "")];
    filled.style.width = `${share}%`;
    return [
      labelled(name),
      status?.zone ?? "",
      number(weight),
      before === after ? number(after) : `${number(before)} → ${number(after)}`,
      [coloured(make("span", "bar", filled), name), `${share.toFixed(share > 0 && share < 1 ? 2 : 0)}%`],
      status?.standbys ? `${number(status.ready_standbys ?? 0)} of ${number(status.standbys)}` : "",
      status?.load_share ? `${Math.round((100 * (status.load ?? 0)) / status.load_share)}% of share` : "",
      status && haveProcesses ? health(status) : "",
      size(status?.report),
      servers.join(", "),
    ];
  });
  const titles = ["Group", "Zone", "Weight", "Shards", "Share", "Standbys ready", "Load", "Health", "Size", "Servers"];
  const none = make("p", "quiet", "No group has joined. Preview a join to get the command for one.");
  fill("groups", rows.length === 0 ? none : table(titles, rows), rest(groups.length, rows.length));
}

/** @param {Cluster | null} cluster Null if the token may not see it. */
export function showMembers(cluster) {
  if (cluster === null) return fill("members", "This token may not see the controller's nodes.");
  const { leader, members } = cluster;
  const rows = members.map(({ id, address, voter, reachable, lag }) => [
    String(id),
    address,
    id === leader ? "leader" : voter ? "voter" : "learner",
    reachable === null ? signed("quiet", "unknown") : reachable ? signed("good", "up") : signed("bad", `down, ${lag} behind`),
  ]);
  fill("members", table(["Node", "Address", "Role", "State"], rows));
}
