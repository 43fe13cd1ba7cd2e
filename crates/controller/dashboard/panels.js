// The parts of a map's page that only show something: its verdict, failing shards, hand-offs, and one shard.

import { labelled } from "./badges.js";
import { Pages, byId, fill, link, make, showVerdict, signed, table } from "./dom.js";
import { currentPlace, linkTo } from "./place.js";
import { problemItem } from "./problems.js";
import { age, count, labelOf, nameOf, number, time } from "./words.js";

const failingPages = new Pages("more-failing", 25, draw);
const handoffPages = new Pages("more-handoffs", 25, draw);

/** @type {Live | null} */
let latest = null;

/**
 * @param {MapSummary} map
 * @returns {Mood}
 */
export function moodOf({ healthy, verdict }) {
  if (!healthy) return "bad";
  return verdict.startsWith("Settled:") ? "good" : verdict.startsWith("Empty") ? "quiet" : "warn";
}

/**
 * @param {MapSummary} map
 * @param {Problem[]} problems Those of this map.
 */
export function showSummary(map, problems) {
  const { verdict, mode, shards, version, paused, standbys, grown_from = {} } = map;
  const [first] = Object.values(grown_from);
  const hasFaultyNode = map.healthy && problems.some((it) => it.unhealthy);
  showVerdict("verdict", hasFaultyNode ? "bad" : moodOf(map), hasFaultyNode ? `A node has a problem. ${verdict}` : verdict);
  const facts = [count(shards, "shard"), first && `grown from ${number(first)}`, `${mode} mode`, standbys && count(standbys, "standby"), `version ${version}`, paused && "paused"];
  fill("facts", facts.filter(Boolean).join(" · "));
  byId("map-problems").hidden = problems.length === 0;
  // The verdict is right above, and is not said twice.
  fill("map-problems", ...problems.map((it) => problemItem(it.text === verdict ? { ...it, text: "" } : it)));
}

/**
 * @param {Status} status
 * @param {number} shard
 */
function shardLink(status, shard) {
  return link(linkTo({ ...currentPlace(), shard: labelOf(status, shard) }), labelOf(status, shard));
}

function draw() {
  if (latest === null) return;
  const { status, fetchedAt } = latest;
  // A large map's status is fetched seldom, and its ages must not stand still meanwhile.
  const elapsed = performance.now() - fetchedAt;

  const failing = failingPages.of(status.failing).map(({ shard, group, error, parked, retry_in_ms }) => [
    shardLink(status, shard),
    labelled(group),
    signed("bad", parked ? `parked for ${age(Math.max(0, (retry_in_ms ?? 0) - elapsed))} more` : "failing"),
    error,
  ]);
  byId("failing-card").hidden = failing.length === 0;
  fill("failing", table(["Shard", "Last on", "State", "Error"], failing));

  const busiest = (status.busiest ?? []).map(({ shard, group, load, hot }) => [
    shardLink(status, shard),
    labelled(group),
    number(load),
    hot ? signed("warn", "more than a group's share") : "",
  ]);
  byId("busiest-card").hidden = busiest.length === 0;
  fill("busiest", table(["Shard", "Group", "Load", "Hot"], busiest));

  const worstFirst = status.handoffs.toSorted((a, b) => Number(b.stuck ?? false) - Number(a.stuck ?? false));
  const handoffs = handoffPages.of(worstFirst).map((it) => [
    shardLink(status, it.shard),
    labelled(it.from),
    labelled(it.to),
    it.step ?? "queued",
    it.epoch > 0 ? String(it.epoch) : "",
    it.stuck ? signed("bad", `stuck for ${age(it.age_ms + elapsed)}`) : it.epoch > 0 ? age(it.age_ms + elapsed) : "",
    [it.waits_for, it.error ? make("div", "", signed("bad", it.error)) : ""],
  ]);
  const queued = status.unsettled.length - status.in_flight;
  byId("handoffs-card").hidden = handoffs.length === 0;
  fill("handoffs-title", `Hand-offs: ${number(status.in_flight)} in flight, ${number(queued)} queued`);
  fill("handoffs", table(["Shard", "From", "To", "Step", "Epoch", "For", "Waits for"], handoffs));
}

/** @param {Live} live */
export function showProgress(live) {
  latest = live;
  draw();
}

/**
 * @param {Scene} scene
 * @param {number} shard
 */
export function showShard(scene, shard) {
  const [holder, other] = [nameOf(scene.holders[shard]), nameOf(scene.moving.get(shard) ?? null)];
  const [isLive, moves] = [scene.note === "", scene.moving.has(shard)];
  const [standbys, load, error] = [scene.standbys?.[shard], scene.loads?.[shard], scene.failing.get(shard)];
  const sentences = [
    isLive ? `Held by ${holder}${moves ? `; its target is ${other}` : ""}.` : `${scene.title}: ${holder}${moves ? `, from ${other}` : ""}.`,
    scene.pins.has(shard) && "It is pinned.",
    standbys && `${isLive ? "Ready standbys" : "Standbys"}: ${standbys.join(", ") || "none"}.`,
    load !== undefined && `Load: ${number(load)}.`,
  ];
  fill("shard-title", `Shard ${labelOf(scene, shard)}`);
  fill("shard-now", sentences.filter(Boolean).join(" "), error ? make("div", "", signed("bad", error)) : "");
}

/** @param {HolderChange[]} changes */
export function showHolders(changes) {
  const rows = changes.map(({ unix_millis, group, epoch, cause }) => [time(unix_millis), nameOf(group), epoch > 0 ? String(epoch) : "", cause]);
  fill("shard-holders", rows.length === 0 ? "" : table(["Since", "Holder", "Epoch", "Why"], rows));
}
