// One map's page. It shows the map as it is, as it was at the version in the address, or as it would be after a plan.

import { Refusal, ask, explain, pathOf } from "./api.js";
import { assignTags } from "./badges.js";
import { byId, fill, make, onSubmit, reveal, typed } from "./dom.js";
import { pointAt, resetGrid, showGrid, startGrid } from "./grid.js";
import { showGroups, startGroups } from "./groups.js";
import { History } from "./history.js";
import { showProgress, showShard, showSummary } from "./panels.js";
import { currentPlace, go } from "./place.js";
import * as scenes from "./scenes.js";
import { preview, startWhatIf, suggest } from "./what-if.js";
import { labelOf } from "./words.js";

/** A larger map's status is slow to make, so it is fetched only when the map has changed, or this often. */
const SMALL_MAP_SHARDS = 16_384;
const LARGE_MAP_MS = 30_000;

const versions = new History("history", "older", pickVersion);
const shardVersions = new History("shard-history", "shard-older", pickVersion);

/** @type {Live | null} */
let live = null;
/** The version in the address, and its scene, or why it has none. @type {{version: string, scene: Scene | string} | null} */
let past = null;
/** @type {{version: number, scene: Scene} | null} */
let plan = null;
/** What was picked when the page was last drawn. @type {{shard: number | null, group: string | null, scene: string}} */
let drawn = { shard: null, group: null, scene: "" };

/** @param {Live} live */
function currentScene(live) {
  const picked = past?.version === currentPlace().version ? past.scene : null;
  return plan?.scene ?? (picked === null || typeof picked === "string" ? scenes.live(live.status, live.config) : picked);
}

/**
 * @param {Scene} scene
 * @param {string} label
 */
function findShard({ names, holders }, label) {
  const shard = names?.indexOf(label) ?? (/^\d+$/.test(label) ? Number(label) : -1);
  return shard >= 0 && shard < holders.length ? shard : null;
}

function draw() {
  const place = currentPlace();
  if (live === null || live.status.name !== place.map) return;
  const scene = currentScene(live);
  const shard = place.shard === null ? null : findShard(scene, place.shard);
  assignTags([...live.status.groups, ...scene.groups].map(({ name }) => name));
  showGroups(scene, live.status.mode !== "table");
  showProgress(live);
  showGrid(scene, { group: place.group, byLoad: place.colour === "load" && scene.loads !== undefined });
  suggest(live.status.groups);
  fill("grid-title", scene.title);
  fill("scene-note", scene.note);
  const lacksVersion = past?.version === place.version && typeof past.scene === "string" ? past.scene : "";
  fill("not-found", lacksVersion || (place.shard !== null && shard === null ? `There is no shard “${place.shard}” here.` : ""));
  byId("live").hidden = scene.note === "" && place.version === null;
  byId("by-load").hidden = scene.loads === undefined;
  byId("by-load").ariaPressed = String(place.colour === "load");
  byId("shard-card").hidden = shard === null;
  if (shard !== null) showShard(scene, shard);
  [versions, shardVersions].forEach((list) => list.mark(plan === null ? place.version : null));
  followPicks(live.status, { shard, group: place.group, scene: scene.note && scene.title });
}

/**
 * Brings what has just been picked into view.
 * @param {Status} status
 * @param {typeof drawn} picked
 */
function followPicks(status, picked) {
  if (picked.shard !== drawn.shard) {
    pointAt(picked.shard);
    if (picked.shard === null) shardVersions.close();
    else shardVersions.open(status.name, picked.shard);
    if (picked.shard !== null) reveal("shard-card");
  } else if (picked.group !== drawn.group && picked.group !== null) {
    reveal("group-card");
  } else if (picked.scene !== drawn.scene && picked.scene !== "") {
    reveal(plan === null ? "grid-title" : "plan");
  }
  drawn = picked;
}

/**
 * @param {Status} status
 * @param {string} wanted
 * @returns {Promise<Scene | string>}
 */
async function fetchPast({ name, version: newest }, wanted) {
  const version = Number(wanted);
  if (!/^\d+$/.test(wanted) || version < 1 || version > newest) return `This map has no version “${wanted}”. It is shown as it is now.`;
  const gone = `Version ${version} has been compacted away. The map is shown as it is now.`;
  try {
    /** @type {[Config, HistoryPage]} */
    const [config, { events }] = await Promise.all([
      ask(pathOf(name, "config", { version })),
      ask(pathOf(name, "history", { before: version + 1, limit: 1 })),
    ]);
    return events[0]?.version === version ? scenes.past(config, events[0]) : gone;
  } catch (error) {
    if (error instanceof Refusal && error.code === "compacted") return gone;
    throw error;
  }
}

/** @param {Version} version */
function pickVersion({ version }) {
  endPlan("");
  go({ version: String(version) });
  draw();
}

/** @param {string} reason */
function endPlan(reason) {
  plan = null;
  fill("plan", reason && make("p", "quiet", reason));
}

async function planChange() {
  const before = live;
  if (before === null) return;
  const planned = await preview(before).catch((error) => fill("plan", make("p", "bad", explain(error))));
  if (live?.status.name !== before.status.name) return;
  plan = planned ? { version: before.config.version, scene: scenes.planned(before.config, planned) } : null;
  draw();
  reveal("plan");
}

export function closeMap() {
  [live, past] = [null, null];
  drawn = { shard: null, group: null, scene: "" };
  endPlan("");
  resetGrid();
  [versions, shardVersions].forEach((list) => list.close());
}

/**
 * @param {Live} live
 * @param {MapSummary} map
 */
function isOutdated({ status, fetchedAt }, map) {
  const hasChanged = status.revision !== map.revision || status.healthy !== map.healthy;
  return hasChanged || map.shards <= SMALL_MAP_SHARDS || performance.now() - fetchedAt > LARGE_MAP_MS;
}

/**
 * @param {MapSummary} map
 * @param {Overview} overview
 */
export async function refreshMap(map, overview) {
  if (live?.status.name !== map.name || live.status.generation !== map.generation) {
    closeMap();
    versions.open(map.name, null);
  }
  if (live === null || isOutdated(live, map)) {
    /** @type {Status} */
    const status = await ask(pathOf(map.name, "status"));
    const [{ version }, fetchedAt] = [status, performance.now()];
    /** @type {Config} */
    const config = live?.config.version === version ? live.config : await ask(pathOf(map.name, "config", { version }));
    live = { status, config, fetchedAt };
  }
  const { status, config } = live;
  const { version } = currentPlace();
  if (version !== null && past?.version !== version) past = { version, scene: await fetchPast(status, version) };
  if (plan !== null && plan.version !== config.version) {
    endPlan(`The preview has ended, because the map has changed: it is at version ${config.version}.`);
  }
  byId("map-page").hidden = false;
  byId("cluster-page").hidden = true;
  showSummary(map, overview.problems.filter((it) => it.map === map.name));
  draw();
  await Promise.all([versions, shardVersions].map((list) => list.catchUp(config.version)));
  draw();
}

export function startMap() {
  startGrid((shard) => live && go({ shard: labelOf(currentScene(live), shard) }));
  startGroups();
  startWhatIf();
  onSubmit("what-if", planChange);
  onSubmit("find", () => go({ shard: typed("find-shard") }));
  byId("live").addEventListener("click", () => {
    endPlan("");
    go({ version: null });
    draw();
  });
  byId("by-load").addEventListener("click", () => go({ colour: currentPlace().colour === null ? "load" : null }));
  byId("shard-close").addEventListener("click", () => go({ shard: null }));
  byId("group-close").addEventListener("click", () => go({ group: null }));
  addEventListener("hashchange", draw);
}
