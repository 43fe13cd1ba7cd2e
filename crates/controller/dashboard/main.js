// Keeps the page up to date: the whole cluster, or the one map that the address names.

import { ask } from "./api.js";
import { isOutOfDate, report, startConnection } from "./connection.js";
import { byId, fill } from "./dom.js";
import { closeMap, isOpen, refreshMap, startMap } from "./map.js";
import { showOverview, startOverview } from "./overview.js";
import { currentPlace } from "./place.js";
import { showElsewhere } from "./problems.js";

const POLL_MS = 1000;

/** Ends the pause between two refreshes. */
let wake = () => {};

/** @type {Overview | null} */
let overview = null;

/** Shows the page that the address names, from what is known now. */
function showPage() {
  if (overview === null) return;
  const { map } = currentPlace();
  const summary = overview.maps.find(({ name }) => name === map);
  if (!isOpen(map) || summary === undefined) closeMap();
  if (summary === undefined) showOverview(overview);
  const isMissing = summary === undefined && map !== "" && overview.controller?.leader !== null;
  fill("missing", isMissing ? `There is no map named “${map}”. It was deleted, or this token may not read it.` : "");
  showElsewhere(overview, summary?.name ?? null);
  fill("map-name", summary?.name ?? "");
  document.title = [overview.healthy ? "" : "Not healthy", summary?.name, "Shardwright"].filter(Boolean).join(" · ");
  byId("cluster-page").hidden = summary !== undefined;
  byId("map-page").hidden = summary === undefined || !isOpen(map);
}

async function refresh() {
  /** @type {Overview} */
  const latest = await ask("overview");
  overview = latest;
  const summary = latest.maps.find(({ name }) => name === currentPlace().map);
  if (summary !== undefined) await refreshMap(summary, latest);
  showPage();
}

startConnection(() => wake());
startOverview();
startMap();
let shownMap = currentPlace().map;
addEventListener("hashchange", () => {
  showPage();
  if (shownMap !== currentPlace().map) scrollTo(0, 0);
  shownMap = currentPlace().map;
  wake();
});
document.addEventListener("visibilitychange", () => wake());

for (let lastTook = 0; ; ) {
  /** @type {Promise<void>} */
  const woken = new Promise((resolve) => (wake = resolve));
  const started = performance.now();
  const error = document.hidden ? undefined : await refresh().then(() => null, (error) => error);
  // One slow refresh is a stall, and two are a large cluster. A page keeps that busy for a fifth of the time at most.
  const took = error === null ? performance.now() - started : 0;
  const usual = Math.min(took, lastTook);
  const pause = Math.max(POLL_MS, 4 * usual);
  lastTook = took;
  if (error !== undefined) report(error, started, pause + 2 * usual);
  await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, error === null && isOutOfDate() ? 0 : pause))]);
}
