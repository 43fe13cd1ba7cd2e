// Plans a change with a dry run, and gives the command that applies exactly that plan.

import { dryRun } from "./api.js";
import { command } from "./commands.js";
import { byId, fill, make, signed, typed } from "./dom.js";
import { count, number } from "./words.js";

const MAX_SUGGESTIONS = 200;

/**
 * The form as a request, and as the words of a command.
 * @param {GroupStatus[]} groups
 */
function readForm(groups) {
  const [group, weight] = [typed("group"), Number(typed("weight"))];
  switch (typed("change")) {
    case "join": {
      const servers = typed("servers").split(",").map((server) => server.trim()).filter(Boolean);
      const subjects = [servers.length > 0 ? `${group}=${servers.join(",")}` : group];
      const flags = weight === 1 ? [] : ["--weight", String(weight)];
      return { route: "join", body: { groups: { [group]: { servers, weight } } }, verb: "join", subjects, flags };
    }
    case "drain":
      return { route: "update", body: { group, weight: 0 }, verb: "drain", subjects: [group], flags: [] };
    case "zone": {
      const subjects = groups.filter(({ zone }) => zone === typed("zone")).map(({ name }) => name);
      return { route: "leave", body: { groups: subjects }, verb: "leave", subjects, flags: [] };
    }
    default:
      return { route: "update", body: { group, weight }, verb: "update", subjects: [group], flags: ["--weight", String(weight)] };
  }
}

/**
 * What would happen at once if these groups were lost with no warning.
 * @param {Status} status
 * @param {string[]} groups
 */
function loss({ holders, ready_standbys }, groups) {
  /** @type {Set<Holder>} */
  const lost = new Set(groups);
  const held = [...holders.keys()].filter((shard) => lost.has(holders[shard]));
  const bare = held.filter((shard) => (ready_standbys?.[shard] ?? []).every((group) => lost.has(group))).length;
  const outcome = bare > 0 ? `${number(bare)} of them would have no ready copy left.` : "Each has a ready standby in another zone.";
  return make("p", "", signed(bare > 0 ? "bad" : "good", `The zone holds ${count(held.length, "shard")}. ${outcome}`));
}

/**
 * Shows a plan, and gives it.
 * @param {Live} live
 */
export async function preview({ status, config }) {
  const { route, body, verb, subjects, flags } = readForm(status.groups);
  const isZone = route === "leave";
  const plan = await dryRun(status.name, route, config.version, body);
  const options = [...flags, `--map=${status.name}`, "--if-version", String(config.version)];
  const words = subjects.some((it) => it.startsWith("-")) ? [...options, "--", ...subjects] : [...subjects, ...options];
  const totals = `${number(plan.moves.length)} of ${count(status.shards, "shard")} would move.`;
  const lead = isZone ? "To empty the zone on purpose:" : "To apply it:";
  fill("plan", isZone ? loss(status, subjects) : "", make("p", "", `${totals} ${lead}`), ...command([verb, ...words]));
  return plan;
}

function showFields() {
  const fields = { group: ["join", "drain", "weight"], weight: ["join", "weight"], servers: ["join"], zone: ["zone"] };
  for (const [field, changes] of Object.entries(fields)) {
    const isUnused = !changes.includes(typed("change"));
    byId(`${field}-field`).hidden = isUnused;
    /** @type {HTMLInputElement} */ (byId(field)).disabled = isUnused;
  }
}

/** @param {GroupStatus[]} groups */
export function suggest(groups) {
  const zones = [...new Set(groups.flatMap(({ zone }) => zone ?? []))].toSorted();
  fill("group-names", ...groups.slice(0, MAX_SUGGESTIONS).map(({ name }) => new Option(name)));
  fill("zone", ...zones.map((zone) => new Option(zone)));
  byId("lose-zone").hidden = zones.length === 0;
}

export function startWhatIf() {
  byId("change").addEventListener("change", showFields);
  showFields();
}
