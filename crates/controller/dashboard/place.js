// What is on show is all in the address, as `#MAP?version=3&shard=5&group=a&colour=load`. So a link, a reload and
// the Back button keep it.

/** @returns {Place} */
export function currentPlace() {
  const [map, query] = location.hash.slice(1).split("?");
  const given = new URLSearchParams(query);
  const [version, shard, group, colour, preview] = ["version", "shard", "group", "colour", "preview"].map((name) => given.get(name));
  return { map: new URLSearchParams(`map=${map}`).get("map") ?? "", version, shard, group, colour, preview };
}

/** @param {Partial<Place>} place */
export function linkTo({ map = "", ...rest }) {
  const query = new URLSearchParams();
  for (const [name, value] of Object.entries(rest)) {
    if (value !== null) query.set(name, value);
  }
  return `#${map}${query.size > 0 ? `?${query}` : ""}`;
}

/** @param {Partial<Place>} changes */
export function go(changes) {
  location.hash = linkTo({ ...currentPlace(), ...changes });
}
