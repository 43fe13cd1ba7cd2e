// Each group's colour and tag. A colour depends only on the group's name, so it is the same for everyone, every time.

import { make } from "./dom.js";

/** How far round the colour wheel each of a name's last characters turns. Names that differ in one are far apart. */
const TURNS = [137.5, 99.5, 148.3, 77.1, 163.7];

/** @type {Map<string, string>} */
const tags = new Map();

/**
 * A, B … Z, AA, AB …
 * @param {number} place
 * @returns {string}
 */
function letters(place) {
  return (place < 26 ? "" : letters(Math.floor(place / 26) - 1)) + String.fromCodePoint(65 + (place % 26));
}

/**
 * Tags tell apart groups whose colours are close. A group keeps its tag for as long as its map is on show.
 * @param {string[]} groups
 */
export function assignTags(groups) {
  for (const group of groups) {
    if (!tags.has(group)) tags.set(group, letters(tags.size));
  }
}

export function forgetTags() {
  tags.clear();
}

/** @param {string} group */
export function tagOf(group) {
  return tags.get(group) ?? "";
}

/** @param {string} group */
export function colourOf(group) {
  const codes = [...new TextEncoder().encode(group)].toReversed();
  const hue = codes.reduce((sum, code, place) => sum + code * TURNS[place % TURNS.length], 0) % 360;
  return `oklch(${codes.reduce((sum, code) => sum + code, 0) % 2 === 0 ? 0.84 : 0.75} 0.11 ${hue.toFixed()})`;
}

/**
 * @template {HTMLElement} T
 * @param {T} element
 * @param {string} group
 */
export function coloured(element, group) {
  element.style.setProperty("--colour", colourOf(group));
  return element;
}

/** @param {Holder} group */
export function labelled(group) {
  return group === null ? ["nobody"] : [coloured(make("i", "cell tag", tagOf(group)), group), group];
}
