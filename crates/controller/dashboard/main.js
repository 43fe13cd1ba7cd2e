// Keeps the page up to date, and connects its parts. The map on show is named after `#` in the address.

import { Refusal, ask, hasToken, pathOf, useToken } from "./api.js";
import { forgetBadges } from "./badges.js";
import { byId, fill, onSubmit } from "./dom.js";
import { pointAt, resetGrid, showGrid, startGrid } from "./grid.js";
import { History } from "./history.js";
import { showGroups, showMembers, showStatus } from "./panels.js";
import * as scenes from "./scenes.js";
import { preview, startWhatIf, suggest } from "./what-if.js";
import { labelOf, nameOf } from "./words.js";

const POLL_MS = 1000;
/** A larger map's status is slow to make, so it is fetched only when the map has changed. */
const SMALL_MAP_SHARDS = 16_384;

/** @type {HTMLSelectElement} */
const chooser = byId("maps");
/** @type {HTMLInputElement} */
const finder = byId("find-shard");
const page = /** @type {HTMLElement} */ (document.querySelector("main"));
const versions = new History("history", "older", (version) => attempt(pickVersion(version)));
const shardVersions = new History("shard-history", "shard-older", (version) => attempt(pickVersion(version)));

/** @type {{status: Status, config: Config} | null} */
let now = null;
/** A version or a plan, while one is on show in place of the live map. @type {Scene | null} */
let still = null;
/** @type {number | null} */
let shard = null;
/** @type {Date | null} */
let lastHeard = null;
/** Ends the pause between two refreshes. */
let wake = () => {};

function draw() {
  if (now === null) return;
  const { status, config } = now;
  const scene = still ?? scenes.live(status, config);
  // First, so that groups get their tags in the order of their names.
  showGroups(scene, status.mode !== "table");
  showStatus(status);
  showGrid(scene);
  suggest(status.groups);
  fill("grid-title", scene.title);
  fill("scene-note", scene.note);
  byId("scene-note").hidden = byId("live").hidden = still === null;
  byId("shard-card").hidden = shard === null;
  if (shard !== null) {
    const [holder, target] = [status.holders[shard], config.shards[shard]];
    const ready = status.ready_standbys?.[shard];
    const standbys = ready === undefined ? "" : ` Ready standbys: ${ready.join(", ") || "none"}.`;
    fill("shard-title", `Shard ${labelOf(status, shard)}`);
    fill("shard-now", `Held by ${nameOf(holder)}${holder === target ? "" : `; its target is ${nameOf(target)}`}.`, standbys);
  }
  page.hidden = false;
}

/**
 * @param {Scene | null} scene
 * @param {number | null} version
 */
function freeze(scene, version) {
  still = scene;
  [versions, shardVersions].forEach((list) => list.mark(version));
  draw();
}

function goLive() {
  fill("plan");
  freeze(null, null);
}

/** @param {Version} version */
async function pickVersion(version) {
  const map = now?.status.name ?? "";
  /** @type {Config} */
  const config = await ask(pathOf(map, "config", { version: version.version }));
  if (now?.status.name !== map) return;
  fill("plan");
  freeze(scenes.past(config, version), version.version);
}

/** @param {number | null} picked */
async function pickShard(picked) {
  shard = picked;
  draw();
  pointAt(picked);
  if (now === null || picked === null) return shardVersions.close();
  shardVersions.open(now.status.name, picked);
  await shardVersions.catchUp(now.config.version);
}

async function planChange() {
  if (now === null) return;
  const { status, config } = now;
  const plan = await preview(status.name, config);
  if (now?.status.name === status.name) freeze(plan && scenes.planned(config, plan), null);
}

/** @param {MapInfo} map */
function openMap(map) {
  [now, shard] = [null, null];
  forgetBadges();
  resetGrid();
  goLive();
  versions.open(map.name, null);
  shardVersions.close();
  finder.type = map.named ? "text" : "number";
  finder.max = String(map.shards - 1);
  document.title = `${map.name} · Shardwright`;
}

async function refresh() {
  // An operator's token may not see the controller's nodes.
  showMembers(await ask("cluster").catch((error) => (error.code === "forbidden" ? null : Promise.reject(error))));
  /** @type {{maps: MapInfo[]}} */
  const { maps } = await ask("maps");
  const map = maps.find(({ name }) => `#${name}` === location.hash) ?? maps.find(({ version }) => version > 0) ?? maps.at(0);
  if (map === undefined) {
    throw new Refusal({ code: "not_found", message: "there are no maps", help: "run `shardwright map create`" });
  }
  fill("maps", ...maps.map(({ name }) => new Option(name)));
  chooser.value = map.name;
  history.replaceState(null, "", `#${map.name}`);
  if (now?.status.name !== map.name || now.status.generation !== map.generation) openMap(map);

  if (now?.status.revision !== map.revision || map.shards <= SMALL_MAP_SHARDS) {
    /** @type {Status} */
    const status = await ask(pathOf(map.name, "status"));
    const { version } = status;
    now = { status, config: now?.config.version === version ? now.config : await ask(pathOf(map.name, "config", { version })) };
    draw();
  }
  await Promise.all([versions, shardVersions].map((list) => list.catchUp(now?.config.version ?? 0)));
  lastHeard = new Date();
}

/**
 * Shows what went wrong, or with null that nothing has.
 * @param {unknown} error
 */
function report(error) {
  const needsToken = error instanceof Refusal && ["unauthenticated", "forbidden"].includes(error.code);
  const cause = error instanceof Refusal ? `The controller says: ${error.message}.` : `Lost the controller at ${location.host}.`;
  const since = lastHeard ? ` This is the map as of ${lastHeard.toLocaleTimeString()}.` : "";
  fill("trouble", error === null ? "" : `✕\u2002${cause}${since} Trying again…`);
  byId("trouble").hidden = error === null || needsToken;
  page.classList.toggle("stale", error !== null);
  page.hidden = needsToken || now === null;

  const wasAsking = !byId("sign-in").hidden;
  byId("sign-in").hidden = !needsToken;
  fill("sign-in-reason", needsToken && hasToken() ? "That token is not known, or may not read every map." : "");
  if (needsToken && !wasAsking) byId("token").focus();
}

/** @param {Promise<unknown>} work */
function attempt(work) {
  work.catch(report);
}

startGrid((picked) => attempt(pickShard(picked)));
startWhatIf();
onSubmit("what-if", () => attempt(planChange()));
finder.addEventListener("input", () => finder.setCustomValidity(""));
onSubmit("find", () => {
  const found = now?.status.names?.indexOf(finder.value.trim()) ?? finder.valueAsNumber;
  finder.setCustomValidity(found < 0 ? "This map has no shard of that name." : "");
  if (finder.reportValidity()) attempt(pickShard(found));
});
onSubmit("sign-in", () => {
  useToken(/** @type {HTMLInputElement} */ (byId("token")).value);
  wake();
});
byId("live").addEventListener("click", goLive);
byId("shard-close").addEventListener("click", () => attempt(pickShard(null)));
byId("older").addEventListener("click", () => attempt(versions.older()));
byId("shard-older").addEventListener("click", () => attempt(shardVersions.older()));
chooser.addEventListener("change", () => (location.hash = chooser.value));
addEventListener("hashchange", () => wake());
document.addEventListener("visibilitychange", () => wake());

for (;;) {
  /** @type {Promise<void>} */
  const woken = new Promise((resolve) => (wake = resolve));
  const started = performance.now();
  if (!document.hidden) await refresh().then(() => report(null), report);
  // However large the map, one page keeps the controller busy for a fifth of the time at most.
  const pause = page.matches(".stale") ? POLL_MS : Math.max(POLL_MS, 4 * (performance.now() - started));
  await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, pause))]);
}
