// Plans a change with a dry run, and gives the command that applies exactly that plan.

import { dryRun } from "./api.js";
import { byId, fill, make } from "./dom.js";
import { count, number } from "./words.js";

const DEFAULT_ENDPOINT = "127.0.0.1:7400";
const MAX_SUGGESTIONS = 200;

/** @param {string} id */
function typed(id) {
  return /** @type {HTMLInputElement} */ (byId(id)).value.trim();
}

/** @param {string} word */
function quoted(word) {
  return /^[\w=,:./-]+$/.test(word) ? word : `'${word.replaceAll("'", String.raw`'\''`)}'`;
}

/** The form as a request, and as the words of a command. */
function readForm() {
  const [group, weight] = [typed("group"), Number(typed("weight"))];
  const servers = typed("servers").split(",").map((server) => server.trim()).filter(Boolean);
  if (typed("change") === "join") {
    const subject = servers.length > 0 ? `${group}=${servers.join(",")}` : group;
    const flags = weight === 1 ? [] : ["--weight", String(weight)];
    return { route: "join", body: { groups: { [group]: { servers, weight } } }, verb: "join", subject, flags };
  }
  return typed("change") === "drain"
    ? { route: "update", body: { group, weight: 0 }, verb: "drain", subject: group, flags: [] }
    : { route: "update", body: { group, weight }, verb: "update", subject: group, flags: ["--weight", String(weight)] };
}

/**
 * Gives the plan, or null if it was refused.
 * @param {string} map
 * @param {Config} config
 */
export async function preview(map, config) {
  const { route, body, verb, subject, flags } = readForm();
  const options = [...flags, `--map=${map}`, "--if-version", String(config.version)];
  options.push(...(location.host === DEFAULT_ENDPOINT ? [] : ["--endpoints", location.host]));
  const words = subject.startsWith("-") ? [...options, "--", subject] : [subject, ...options];
  try {
    const plan = await dryRun(map, route, config.version, body);
    const totals = `${number(plan.moves.length)} of ${count(config.shards.length, "shard")} would move. To apply it:`;
    fill("plan", make("p", "", totals), make("code", "", ["shardwright", verb, ...words].map(quoted).join(" ")));
    return plan;
  } catch (error) {
    fill("plan", make("p", "bad", error instanceof Error ? error.message : String(error)));
    return null;
  }
}

/** @param {GroupStatus[]} groups */
export function suggest(groups) {
  fill("group-names", ...groups.slice(0, MAX_SUGGESTIONS).map(({ name }) => new Option(name)));
}

export function startWhatIf() {
  const showFields = () => {
    byId("servers-field").hidden = typed("change") !== "join";
    byId("weight-field").hidden = typed("change") === "drain";
  };
  byId("change").addEventListener("change", showFields);
  showFields();
}
