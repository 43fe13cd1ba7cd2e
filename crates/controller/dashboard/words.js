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
  return millis < 120_000 ? `${(millis / 1000).toFixed(1)} s` : `${Math.round(millis / 60_000)} min`;
}

/** @param {number} unixMillis */
export function time(unixMillis) {
  return new Date(unixMillis).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
}

/** @param {Holder} holder */
export function nameOf(holder) {
  return holder ?? "nobody";
}

/**
 * @param {string} verb
 * @param {string[]} names
 */
function groups(verb, names) {
  return names.length === 0 ? "" : `${verb} ${names.length > MAX_NAMES ? count(names.length, "group") : names.join(", ")}`;
}

/** @param {Delta} delta */
export function summary({ moves, joined, left, updated, pinned, unpinned }) {
  const [first] = moves;
  const parts = [
    groups("join", Object.keys(joined)),
    groups("leave", left),
    groups("update", Object.keys(updated)),
    moves.length === 1 ? `shard ${first.shard}: ${nameOf(first.from)} → ${nameOf(first.to)}` : "",
    moves.length > 1 ? count(moves.length, "move") : "",
    pinned.length > 0 ? `pin ${count(pinned.length, "shard")}` : "",
    unpinned.length > 0 ? `unpin ${count(unpinned.length, "shard")}` : "",
  ];
  return parts.filter(Boolean).join("; ");
}
