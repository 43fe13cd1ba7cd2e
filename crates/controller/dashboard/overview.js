// The first screen: what is wrong anywhere, then every map and every node, worst first.

import { Pages, byId, fill, link, make, showVerdict, signed, table, typed } from "./dom.js";
import { moodOf } from "./panels.js";
import { linkTo } from "./place.js";
import { problemItem } from "./problems.js";
import { count, number, time } from "./words.js";

const MOODS = ["bad", "warn", "good", "quiet"];

const problemPages = new Pages("more-problems", 10, draw);
const mapPages = new Pages("more-maps", 50, draw);
const storePages = new Pages("more-stores", 50, draw);

/** @type {Overview | null} */
let latest = null;

/** @param {Overview} overview */
function showProblems({ healthy, problems, maps, controller }) {
  const faults = problems.filter((it) => it.unhealthy).length;
  const nodes = maps.flatMap((map) => map.store_groups).filter((it) => it.shards > 0).flatMap((it) => it.nodes);
  const covered = [
    count(maps.length, "map"),
    controller && count(controller.members.length, "controller node"),
    nodes.length > 0 && count(nodes.length, "store node"),
  ];
  if (healthy) {
    showVerdict("cluster-verdict", problems.length > 0 ? "warn" : "good", `Healthy: ${covered.filter(Boolean).join(", ")}.`);
  } else {
    showVerdict("cluster-verdict", "bad", `Not healthy: ${count(faults, "problem")}.`);
  }
  byId("problems-card").hidden = problems.length === 0;
  fill("problems", ...problemPages.of(problems).map(problemItem));
}

/** @param {Overview} overview */
function showMaps({ maps, controller }) {
  const wanted = typed("find-map").toLowerCase();
  const found = maps.filter(({ name }) => name.toLowerCase().includes(wanted));
  const ordered = MOODS.flatMap((mood) => found.filter((map) => moodOf(map) === mood));
  const rows = mapPages.of(ordered).map((map) => [
    link(linkTo({ map: map.name }), map.name),
    map.mode,
    number(map.shards),
    number(map.group_count),
    signed(moodOf(map), map.verdict),
  ]);
  const none = controller?.leader === null ? "Unknown, until there is a leader." : "There are none.";
  fill("maps", rows.length > 0 ? table(["Map", "Mode", "Shards", "Groups", "State"], rows) : none);
}

/** @param {Cluster | null} cluster Null if the token may not see it. */
function showMembers(cluster) {
  if (cluster === null) return fill("members", "This token may not see the controller's nodes.");
  const rows = cluster.members.map(({ id, address, voter, reachable, ...disk }) => [
    String(id),
    address,
    id === cluster.leader ? "leader" : voter ? "voter" : "learner",
    nodeState(reachable, disk),
  ]);
  fill("members", table(["Node", "Address", "Role", "State"], rows));
}

/**
 * @param {boolean | null} isUp Null if nobody knows.
 * @param {Disk} disk
 */
function nodeState(isUp, { disk_nearly_full, repaired_at_ms }) {
  if (isUp === null) return signed("warn", "unknown");
  if (!isUp) return signed("bad", "down");
  const repair = repaired_at_ms ? make("div", "", signed("warn", `repaired ${time(repaired_at_ms)}`)) : "";
  return [disk_nearly_full ? signed("bad", "disk nearly full") : signed("good", "up"), repair];
}

/** @param {Overview} overview */
function showArchives({ controller, maps }) {
  const groups = maps.flatMap((map) => map.store_groups.map(({ name, archive }) => ({ name: `${map.name} / ${name}`, archive })));
  const rows = [{ name: "controller", archive: controller?.archive }, ...groups].flatMap(({ name, archive }) => {
    if (!archive) return [];
    const spans = archive.window.map((it) => make("div", "", `${time(it.from_ms)} to ${time(it.to_ms)}`));
    const gaps = spans.length > 1 ? signed("warn", count(spans.length - 1, "gap")) : signed("good", "current");
    return [[name, spans.length > 0 ? spans : "nothing yet", archive.problem ? signed("bad", archive.problem) : gaps]];
  });
  byId("archives-card").hidden = rows.length === 0;
  fill("archives", table(["Of", "Can be restored to", "State"], rows));
}

/** @param {Overview} overview */
function showStores({ maps }) {
  const groups = maps.flatMap(({ name: map, store_groups }) => store_groups.map((group) => ({ map, group })));
  /** @param {{group: StoreGroup}} row */
  const isWell = ({ group }) => group.health === "up" && group.nodes.every((it) => it.up && !it.disk_nearly_full);
  const rows = storePages.of(groups.toSorted((a, b) => Number(isWell(a)) - Number(isWell(b)))).flatMap(({ map, group }) =>
    group.nodes.map(({ id, redis, leader, up, ...disk }) => [
      link(linkTo({ map, group: group.name }), `${map} / ${group.name}`),
      String(id),
      redis,
      leader && group.health === "up" ? "leader" : "",
      nodeState(group.health === "up" ? up : null, disk),
    ]),
  );
  byId("stores-card").hidden = rows.length === 0;
  fill("stores", table(["Group", "Node", "Redis", "Role", "State"], rows));
}

function draw() {
  if (latest === null) return;
  showProblems(latest);
  showMaps(latest);
  showMembers(latest.controller);
  showStores(latest);
  showArchives(latest);
}

/** @param {Overview} overview */
export function showOverview(overview) {
  latest = overview;
  draw();
}

export function startOverview() {
  byId("find-map").addEventListener("input", draw);
}
