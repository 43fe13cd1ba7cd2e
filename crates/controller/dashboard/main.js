// Keeps the page up to date: the whole cluster, or the one map that the address names.

import { ask } from "./api.js";
import { report, startConnection } from "./connection.js";
import { byId, fill } from "./dom.js";
import { closeMap, refreshMap, startMap } from "./map.js";
import { showOverview, startOverview } from "./overview.js";
import { currentPlace } from "./place.js";
import { showElsewhere } from "./problems.js";

const POLL_MS = 1000;

/** Ends the pause between two refreshes. */
let wake = () => {};

async function refresh() {
  /** @type {Overview} */
  const overview = await ask("overview");
  const { map } = currentPlace();
  const hasLeader = overview.controller?.leader !== null;
  const summary = overview.maps.find(({ name }) => name === map);
  if (summary === undefined) {
    closeMap();
    showOverview(overview);
    const isMissing = map !== "" && hasLeader;
    fill("missing", isMissing ? `There is no map named “${map}”. It was deleted, or this token may not read it.` : "");
  } else {
    await refreshMap(summary, overview);
  }
  showElsewhere(overview, summary?.name ?? null);
  fill("map-name", summary?.name ?? "");
  document.title = [overview.healthy ? "" : "Not healthy", summary?.name, "Shardwright"].filter(Boolean).join(" · ");
  byId("cluster-page").hidden = summary !== undefined;
  byId("map-page").hidden = summary === undefined;
}

startConnection(() => wake());
startOverview();
startMap();
addEventListener("hashchange", () => wake());
document.addEventListener("visibilitychange", () => wake());

for (;;) {
  /** @type {Promise<void>} */
  const woken = new Promise((resolve) => (wake = resolve));
  const started = performance.now();
  const hasFailed = !document.hidden && (await refresh().then(() => report(null), report));
  // However large the cluster, one page keeps the controller busy for a fifth of the time at most.
  const pause = hasFailed ? POLL_MS : Math.max(POLL_MS, 4 * (performance.now() - started));
  await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, pause))]);
}
