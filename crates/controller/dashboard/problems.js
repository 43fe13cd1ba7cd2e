// The problems that the controller has found: what is wrong, since when, and what to run.

import { command } from "./commands.js";
import { byId, fill, link, make, signed } from "./dom.js";
import { linkTo } from "./place.js";
import { count, since } from "./words.js";

/** @param {Problem} problem */
export function problemItem({ map, unhealthy, text, age_ms, advice, command: line }) {
  const subject = map === null ? "Controller" : link(linkTo({ map }), map);
  return make(
    "li",
    unhealthy ? "problem" : "problem notice",
    make("p", "heading", make("b", "", subject), make("span", "quiet", since(age_ms))),
    ...(text === "" ? [] : [make("p", "", signed(unhealthy ? "bad" : "warn", text))]),
    make("p", "quiet", `${advice}:`),
    ...command(line.split(" ").slice(1)),
  );
}

/**
 * On a map's page, says so if something else is wrong.
 * @param {Overview} overview
 * @param {string | null} map Null on the cluster's page.
 */
export function showElsewhere({ problems }, map) {
  const others = problems.filter((it) => it.unhealthy && it.map !== map).length;
  byId("elsewhere").hidden = map === null || others === 0;
  fill("elsewhere", signed("bad", `${count(others, "problem")} elsewhere`));
}
