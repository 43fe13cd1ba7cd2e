// What there is to show: the map as it is, as it was at a version, or as it would be after a plan.

import { count, number, summary } from "./words.js";

/**
 * @param {Status} status
 * @param {Config} config
 * @returns {Scene}
 */
export function live(status, config) {
  /** A shard is also unsettled while a standby catches up, or an old copy is dropped. @param {number} shard */
  const isMoving = (shard) => status.holders[shard] !== config.shards[shard];
  return {
    title: "Holders now",
    note: "",
    holders: status.holders,
    names: status.names,
    moving: new Map(status.unsettled.filter(isMoving).map((shard) => [shard, config.shards[shard]])),
    pins: new Set(config.pins),
    failing: new Map(status.failing.map(({ shard, error }) => [shard, error])),
    standbys: status.ready_standbys,
    loads: status.loads,
    rules: config.rules,
    groups: status.groups.map((it) => ({ ...it, labels: config.groups[it.name]?.labels, before: it.held, after: it.target, status: it })),
  };
}

/**
 * The map now, if a zone were lost with no warning.
 * @param {Status} status
 * @param {Config} config
 * @param {string} zone
 * @returns {Scene}
 */
export function withoutZone(status, config, zone) {
  /** @type {Set<Holder>} */
  const left = new Set(status.groups.filter((it) => it.zone !== zone && ["live", "none"].includes(it.contact)).map(({ name }) => name));
  /** @type {Scene} */
  const scene = { ...live(status, config), holders: [...status.holders], moving: new Map(), failing: new Map() };
  for (const [shard, holder] of status.holders.entries()) {
    if (left.has(holder) || status.names?.[shard] === null) continue;
    scene.holders[shard] = status.ready_standbys?.[shard].find((group) => left.has(group)) ?? null;
    scene.moving.set(shard, holder);
    if (scene.holders[shard] === null) scene.failing.set(shard, "It would have no ready copy.");
  }
  const note = `${count(scene.moving.size - scene.failing.size, "shard")} would fail over, and ${number(scene.failing.size)} would have no ready copy`;
  return { ...scene, title: `Holders if zone ${zone} were lost now`, note };
}

/**
 * @param {string} title
 * @param {Omit<Config, "version">} after
 * @param {Delta} delta What led to `after`.
 * @returns {Scene}
 */
function changed(title, after, delta) {
  const blank = { servers: [], weight: 0, before: 0, after: 0 };
  const names = [...new Set([...Object.keys(after.groups), ...delta.left])].toSorted();
  const described = new Map(Object.entries(after.groups));
  /** @type {Map<Holder, GroupRow>} */
  const rows = new Map(names.map((name) => [name, { ...blank, ...described.get(name), name }]));
  const moving = new Map(delta.moves.map(({ shard, from }) => [shard, from]));
  for (const [shard, holder] of after.shards.entries()) {
    const [from, to] = [rows.get(moving.has(shard) ? (moving.get(shard) ?? null) : holder), rows.get(holder)];
    if (from) from.before += 1;
    if (to) to.after += 1;
  }
  const note = summary(delta) || "nothing changes";
  const { shards: holders, names: shardNames, standbys, rules } = after;
  return { title, note, holders, names: shardNames, standbys, rules, moving, pins: new Set(after.pins), failing: new Map(), groups: [...rows.values()] };
}

/**
 * @param {Config} config
 * @param {Version} version
 */
export function past(config, version) {
  return changed(`Targets at version ${config.version}`, config, version);
}

/**
 * @param {Config} config
 * @param {Plan} plan
 * @param {number[]} [loads]
 * @returns {Scene}
 */
export function planned(config, plan, loads) {
  const [shards, unpinned] = [[...config.shards], new Set(plan.unpinned)];
  for (const { shard, to } of plan.moves) {
    shards[shard] = to;
  }
  const standbys = config.standbys && [...config.standbys];
  for (const { shard, to } of plan.standbys ?? []) {
    if (standbys) standbys[shard] = to;
  }
  const groups = { ...config.groups, ...plan.joined, ...plan.updated };
  const pins = config.pins.filter((shard) => !unpinned.has(shard));
  const scene = changed(`Plan from version ${config.version}, not applied`, { shards, groups, pins, standbys, names: config.names, rules: config.rules }, plan);
  return { ...scene, loads, groups: scene.groups.map((row) => ({ ...row, loadChange: plan.loads?.[row.name] })) };
}
