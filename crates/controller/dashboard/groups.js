// The table of groups, which can be searched, and the shards of the one that is picked.

import { coloured, labelled } from "./badges.js";
import { Pages, byId, fill, link, make, signed, table, typed } from "./dom.js";
import { currentPlace, linkTo } from "./place.js";
import { bytes, count, labelOf, number, pairs } from "./words.js";

/** A group with more than this percentage of its share of the load stands out. */
const BUSY_PERCENT = 125;
const MAX_RULE_ITEMS = 12;

const groupPages = new Pages("more-groups", 100, draw);
const shardPages = new Pages("more-shards", 200, draw);

/** @type {{scene: Scene, haveProcesses: boolean} | null} */
let latest = null;

/** @param {GroupStatus} status */
function health({ health, contact, place, away, on_probation }) {
  const mood = /** @type {const} */ ({ live: on_probation ? "warn" : "good", unheard: "warn", lost: "bad", none: "quiet" })[contact];
  const state = away ? "away" : health !== "up" ? health : { live: on_probation ? "on probation" : "up", unheard: "unknown", lost: "not serving", none: "" }[contact];
  return signed(mood, state + { joined: "", leaving: ", leaving", left: ", not joined" }[place]);
}

/** @param {GroupStatus["report"] | undefined} report */
function size(report) {
  const isStore = typeof report?.keys === "number" && typeof report.bytes === "number";
  return isStore ? `${count(Number(report.keys), "key")}, ${bytes(Number(report.bytes))}` : "";
}

/** @param {GroupStatus | undefined} status */
function proxy(status) {
  const { upstream, outage } = status?.report?.proxy ?? {};
  if (typeof upstream !== "string" || status?.contact !== "live") return "";
  return typeof outage === "string" ? signed("bad", outage) : signed("good", upstream);
}

/**
 * @param {string} group
 * @param {number} percent
 */
function bar(group, percent) {
  const filled = make("i", "");
  filled.style.width = `${Math.min(percent, 100)}%`;
  return coloured(make("span", "bar", filled), group);
}

/** @param {GroupStatus | undefined} status */
function load(status) {
  if (!status?.load_share) return "";
  const percent = Math.round((100 * (status.load ?? 0)) / status.load_share);
  const marked = bar(status.name, percent / 2);
  marked.classList.add("halved");
  return [marked, make("span", percent > BUSY_PERCENT ? "warn" : "", `${percent}% of share`)];
}

/**
 * Groups that are lost or changing come first.
 * @param {Scene} scene
 * @param {boolean} haveProcesses
 */
function showTable({ groups, holders, names }, haveProcesses) {
  const shards = names?.filter(Boolean).length ?? holders.length;
  const wanted = typed("find-group").toLowerCase();
  const found = groups.filter(({ name, zone = "", labels, servers }) => [name, zone, pairs(labels), ...servers].join(" ").toLowerCase().includes(wanted));
  /** @param {GroupRow} group */
  const urgency = ({ status, before, after }) => (status?.contact === "lost" ? 2 : Number(before !== after));
  const ordered = found.length > 10 ? found.toSorted((a, b) => urgency(b) - urgency(a)) : found;
  const rows = groupPages.of(ordered).map(({ name, zone, labels, weight, before, after, servers, status, loadChange }) => {
    const share = (100 * after) / Math.max(shards, 1);
    return [
      link(linkTo({ ...currentPlace(), group: name }), ...labelled(name)),
      zone ?? "",
      pairs(labels),
      number(weight),
      before === after ? number(after) : `${number(before)} → ${number(after)}`,
      [bar(name, share), `${share.toFixed(share > 0 && share < 1 ? 2 : 0)}%`],
      status?.standbys ? `${number(status.ready_standbys ?? 0)} of ${number(status.standbys)}` : "",
      loadChange ? `${number(loadChange.before)} → ${number(loadChange.after)}` : load(status),
      status && haveProcesses ? health(status) : "",
      size(status?.report),
      proxy(status),
      servers.join(", "),
    ];
  });
  const titles = ["Group", "Zone", "Labels", "Weight", "Shards", "Share", "Standbys ready", "Load", "Health", "Size", "Proxy to", "Servers"];
  const none = groups.length > 0 ? "No group matches." : "No group has joined. Preview a join to get the command for one.";
  fill("groups", rows.length === 0 ? make("p", "quiet", none) : table(titles, rows));
}

/**
 * @param {Scene} scene
 * @param {string} group
 */
function showShardsOf(scene, group) {
  /** Runs of numbered shards, or single named ones. @type {[number, number][]} */
  const runs = [];
  let total = 0;
  for (const [shard, holder] of scene.holders.entries()) {
    if (holder !== group) continue;
    const last = runs.at(-1);
    total += 1;
    if (scene.names === undefined && last?.[1] === shard - 1) last[1] = shard;
    else runs.push([shard, shard]);
  }
  const isKnown = scene.groups.some(({ name }) => name === group);
  const standbys = scene.standbys?.filter((list) => list.includes(group)).length ?? 0;
  const also = standbys > 0 ? `, and is a standby of ${number(standbys)}` : "";
  fill("group-title", `Group ${group}`);
  fill("group-now", isKnown ? `It has ${count(total, "shard")}${also}.` : "There is no such group here.");
  const links = shardPages.of(runs).map(([first, last]) => {
    const shard = labelOf(scene, first);
    return link(linkTo({ ...currentPlace(), shard }), first === last ? shard : `${first}-${last}`);
  });
  fill("group-shards", ...links);
}

/** @param {Scene} scene */
function showRules({ rules = {} }) {
  const rows = Object.entries(rules).map(([name, { shards, require, apart, prefer }]) => [
    name,
    shards.length > MAX_RULE_ITEMS ? `${shards.slice(0, MAX_RULE_ITEMS).join(", ")}…` : shards.join(", "),
    pairs(require),
    apart ? "yes" : "",
    prefer ? "yes" : "",
  ]);
  byId("rules-card").hidden = rows.length === 0;
  fill("rules", table(["Rule", "Shards", "Requires", "Apart", "May give way"], rows));
}

function draw() {
  if (latest === null) return;
  const { group } = currentPlace();
  showTable(latest.scene, latest.haveProcesses);
  showRules(latest.scene);
  byId("group-card").hidden = group === null;
  if (group !== null) showShardsOf(latest.scene, group);
}

/**
 * @param {Scene} scene
 * @param {boolean} haveProcesses
 */
export function showGroups(scene, haveProcesses) {
  latest = { scene, haveProcesses };
  draw();
}

export function startGroups() {
  byId("find-group").addEventListener("input", draw);
}
