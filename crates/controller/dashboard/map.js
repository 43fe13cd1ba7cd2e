// One map's page. It shows the map as it is, as it was at the version in the address, or as it would be after a plan.

import { Refusal, ask, explain, pathOf } from "./api.js";
import { assignTags, forgetTags } from "./badges.js";
import { byId, fill, make, onSubmit, reveal, typed } from "./dom.js";
import { pointAt, resetGrid, showGrid, startGrid } from "./grid.js";
import { showGroups, startGroups } from "./groups.js";
import { History } from "./history.js";
import { showHolders, showProgress, showShard, showSummary } from "./panels.js";
import { currentPlace, go } from "./place.js";
import * as scenes from "./scenes.js";
import { preview, showLoss, startWhatIf, suggest } from "./what-if.js";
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
/** The zone whose loss is on show. @type {string | null} */
let lostZone = null;
/** The revision and the shard that the changes of holder on show are of. */
let holdersOf = "";
/** What was picked when the page was last drawn. @type {{shard: number | null, label: string | null, group: string | null, scene: string}} */
let drawn = { shard: null, label: null, group: null, scene: "" };

/** @param {Live} live */
function currentScene(live) {
  if (lostZone !== null) return scenes.withoutZone(live.status, live.config, lostZone);
  const picked = past?.version === currentPlace().version ? past.scene : null;
  return plan?.scene ?? (picked === null || typeof picked === "string" ? scenes.live(live.status, live.config) : picked);
}

/**
 * @param {{names?: Names, holders: Holder[]}} scene
 * @param {string} label
 */
function findShard({ names, holders }, label) {
  const shard = names?.indexOf(label) ?? (/^\d+$/.test(label) ? Number(label) : -1);
  return shard >= 0 && shard < holders.length ? shard : null;
}

/**
 * The shard that a person means: by its number, however that is grouped, or by any part of its name.
 * @param {Scene} scene
 * @param {string} text
 */
function search({ names }, text) {
  if (names === undefined) return text.replaceAll(/[,_'\s]/gu, "");
  const found = names.filter((name) => name?.toLowerCase().includes(text.toLowerCase()));
  return found.find((name) => name === text) ?? found.toSorted((a, b) => (a?.length ?? 0) - (b?.length ?? 0))[0] ?? text;
}

function draw() {
  const place = currentPlace();
  if (live === null || live.status.name !== place.map) return;
  if (place.preview === null && (plan !== null || lostZone !== null)) endPlan("");
  const scene = currentScene(live);
  if (lostZone !== null) showLoss(scene);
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
  for (const list of [versions, shardVersions]) list.trim(live.status.oldest_version);
  // A past version's name may have another number now, or none.
  const isAlike = scene.names !== undefined || scene.holders.length === live.status.holders.length;
  const label = place.shard !== null && isAlike && findShard(live.status, place.shard) === shard ? place.shard : null;
  followPicks(live.status, { shard, label, group: place.group, scene: scene.note && scene.title });
}

/**
 * Brings what has just been picked into view.
 * @param {Status} status
 * @param {typeof drawn} picked
 */
function followPicks(status, picked) {
  if (picked.shard !== drawn.shard || picked.label !== drawn.label) {
    pointAt(picked.shard);
    showHolders([]);
    holdersOf = "";
    if (picked.shard === null || picked.label === null) shardVersions.close();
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
  go({ version: String(version), preview: null });
  draw();
}

/** @param {string} reason */
function endPlan(reason) {
  [plan, lostZone] = [null, null];
  fill("plan", reason && make("p", "quiet", reason));
}

async function planChange() {
  const before = live;
  if (before === null) return;
  const zone = typed("change") === "zone" ? typed("zone") : null;
  const planned = zone === null && (await preview(before).catch((error) => fill("plan", make("p", "bad", explain(error)))));
  if (live?.status.name !== before.status.name) return;
  plan = planned ? { version: before.config.version, scene: scenes.planned(before.config, planned, before.status.loads) } : null;
  lostZone = zone;
  go({ preview: "on" });
  draw();
  reveal("plan");
}

/** @param {string} map */
export function isOpen(map) {
  return live?.status.name === map;
}

/** @param {Status} status */
async function fetchHolders({ name, revision, mode }) {
  const { shard, label } = drawn;
  const subject = `${revision} ${label}`;
  if (shard === null || label === null || mode === "table" || holdersOf === subject) return;
  /** @type {HistoryPage} */
  const { holders = [] } = await ask(pathOf(name, "history", { shard, limit: 1 }));
  if (drawn.label !== label) return;
  holdersOf = subject;
  showHolders(holders);
}

export function closeMap() {
  forgetTags();
  [live, past] = [null, null];
  drawn = { shard: null, label: null, group: null, scene: "" };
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
  // After a growth, a number is another shard's.
  const hasGrown = live !== null && live.status.names === undefined && live.status.shards !== map.shards;
  if (live?.status.name !== map.name || live.status.generation !== map.generation || hasGrown) {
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
  if (currentPlace().map !== map.name) return;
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
  await Promise.all([fetchHolders(status), ...[versions, shardVersions].map((list) => list.catchUp(config.version))]);
  draw();
}

export function startMap() {
  startGrid((shard) => live && go({ shard: labelOf(currentScene(live), shard) }));
  startGroups();
  startWhatIf();
  onSubmit("what-if", planChange);
  onSubmit("find", () => live && go({ shard: search(currentScene(live), typed("find-shard")) }));
  byId("live").addEventListener("click", () => {
    endPlan("");
    go({ version: null, preview: null });
    draw();
  });
  byId("by-load").addEventListener("click", () => go({ colour: currentPlace().colour === null ? "load" : null }));
  byId("shard-close").addEventListener("click", () => go({ shard: null }));
  byId("group-close").addEventListener("click", () => go({ group: null }));
  addEventListener("hashchange", draw);
}
