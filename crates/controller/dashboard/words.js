// Numbers and changes, in words.

const MAX_NAMES = 3;

/** @param {number} value */
export function number(value) {
  return value.toLocaleString("en");
}

/**
 * @param {number} value
 * @param {string} noun
 */
export function count(value, noun) {
  return `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/** @param {number} value */
export function bytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), units.length - 1);
  return `${(value / 1024 ** power).toFixed(power === 0 ? 0 : 1)} ${units[power]}`;
}

/** @param {number} millis */
export function age(millis) {
  const minutes = Math.floor(millis / 60_000);
  if (minutes < 2) return `${Math.floor(millis / 1000)} s`;
  return minutes < 120 ? `${minutes} min` : `${Math.floor(minutes / 60)} h`;
}

/** @param {number} millis How long ago it began. */
export function since(millis) {
  const start = new Date(Date.now() - millis);
  const dateStyle = start.toDateString() === new Date().toDateString() ? undefined : "medium";
  return `since ${start.toLocaleString(undefined, { dateStyle, timeStyle: "short" })} (${age(millis)})`;
}

/** @param {number} unixMillis */
export function time(unixMillis) {
  return new Date(unixMillis).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
}

/**
 * @param {{names?: Names}} map
 * @param {number} shard
 */
export function labelOf({ names }, shard) {
  return names === undefined ? String(shard) : (names[shard] ?? `(unused ${shard})`);
}

/** @param {Holder} holder */
export function nameOf(holder) {
  return holder ?? "nobody";
}

/**
 * @param {string} verb
 * @param {string[]} names
 */
function listed(verb, names, noun = "group") {
  return names.length === 0 ? "" : `${verb} ${names.length > MAX_NAMES ? count(names.length, noun) : names.join(", ")}`;
}

/** @param {Labels} [labels] */
export function pairs(labels = {}) {
  return Object.entries(labels).map((pair) => pair.join("=")).join(", ");
}

/** @param {Delta} delta */
export function summary({ moves, joined, left, updated, pinned, unpinned, standbys = [], added = {}, removed = {}, names = {}, growth, rules = {}, removed_rules = [] }) {
  const [first] = moves;
  const parts = [
    growth ? `grow from ${number(growth.from)} to ${count(growth.to, "shard")}` : "",
    listed("set rule", Object.keys(rules), "rule"),
    listed("remove rule", removed_rules, "rule"),
    listed("join", Object.keys(joined)),
    listed("leave", left),
    listed("update", Object.keys(updated)),
    listed("add", Object.values(added), "shard"),
    listed("remove", Object.values(removed), "shard"),
    moves.length === 1 ? `shard ${added[first.shard] ?? removed[first.shard] ?? names[first.shard] ?? first.shard}: ${nameOf(first.from)} → ${nameOf(first.to)}` : "",
    moves.length > 1 ? count(moves.length, "move") : "",
    standbys.length > 0 ? `new standbys for ${count(standbys.length, "shard")}` : "",
    pinned.length > 0 ? `pin ${count(pinned.length, "shard")}` : "",
    unpinned.length > 0 ? `unpin ${count(unpinned.length, "shard")}` : "",
  ];
  return parts.filter(Boolean).join("; ");
}
