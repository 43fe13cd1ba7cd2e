// Plans a change with a dry run, and gives the command that applies exactly that plan.

import { dryRun } from "./api.js";
import { command } from "./commands.js";
import { byId, fill, make, signed, typed } from "./dom.js";
import { count, labelOf, number } from "./words.js";

const MAX_SUGGESTIONS = 200;
const MAX_LISTED = 12;

/** The form as a request, and as the words of a command. */
function readForm() {
  const [group, weight, zone] = [typed("group"), Number(typed("weight")), typed("join-zone") || undefined];
  switch (typed("change")) {
    case "join": {
      const servers = typed("servers").split(",").map((server) => server.trim()).filter(Boolean);
      const subjects = [servers.length > 0 ? `${group}=${servers.join(",")}` : group];
      const flags = [...(weight === 1 ? [] : ["--weight", String(weight)]), ...(zone ? [`--zone=${zone}`] : [])];
      return { route: "join", body: { groups: { [group]: { servers, weight, zone } } }, verb: "join", subjects, flags };
    }
    case "drain":
      return { route: "update", body: { group, weight: 0 }, verb: "drain", subjects: [group], flags: [] };
    case "leave":
      return { route: "leave", body: { groups: [group] }, verb: "leave", subjects: [group], flags: [] };
    default:
      return { route: "update", body: { group, weight }, verb: "update", subjects: [group], flags: ["--weight", String(weight)] };
  }
}

/**
 * Says what the loss of a zone would do.
 * @param {Scene} scene
 */
export function showLoss(scene) {
  const bare = [...scene.failing.keys()].slice(0, MAX_LISTED).map((shard) => labelOf(scene, shard));
  const more = scene.failing.size > bare.length ? ` and ${number(scene.failing.size - bare.length)} more` : "";
  const outcome = bare.length > 0 ? `No ready copy would be left of ${bare.join(", ")}${more}.` : "Each has a ready standby in another zone.";
  fill("plan", make("p", "", signed(bare.length > 0 ? "bad" : "good", `${count(scene.moving.size, "shard")} would need another holder. ${outcome}`)));
}

/**
 * Shows a plan, and gives it.
 * @param {Live} live
 */
export async function preview({ status, config }) {
  const { route, body, verb, subjects, flags } = readForm();
  const plan = await dryRun(status.name, route, config.version, body);
  const options = [...flags, `--map=${status.name}`, "--if-version", String(config.version)];
  const words = subjects.some((it) => it.startsWith("-")) ? [...options, "--", ...subjects] : [...subjects, ...options];
  const totals = `${number(plan.moves.length)} of ${count(status.shards, "shard")} would move.`;
  const warnings = (plan.warnings ?? []).map((it) => make("p", "", signed("warn", it)));
  if (plan.changed) fill("plan", ...warnings, make("p", "", `${totals} To apply it:`), ...command([verb, ...words]));
  else fill("plan", make("p", "quiet", "Nothing would change."));
  return plan;
}

function showFields() {
  const fields = { group: ["join", "leave", "drain", "weight"], weight: ["join", "weight"], servers: ["join"], "join-zone": ["join"], zone: ["zone"] };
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
  fill("zone-names", ...zones.map((zone) => new Option(zone)));
  byId("lose-zone").hidden = zones.length === 0;
}

export function startWhatIf() {
  byId("change").addEventListener("change", showFields);
  showFields();
}
