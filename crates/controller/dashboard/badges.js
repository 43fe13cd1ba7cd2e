// Each group's colour and tag. A group keeps them for as long as its map stays open.

import { make } from "./dom.js";

const COLOURS = ["#74aef2", "#f2b25c", "#5fcaa8", "#e893bd", "#b3a0f2", "#c3d46a", "#f28e7c", "#72cfe3", "#cfb08e", "#a9b4c6"];

/** @type {Map<string, {colour: string, tag: string}>} */
const badges = new Map();

/**
 * A, B … Z, AA, AB …
 * @param {number} place
 * @returns {string}
 */
function letters(place) {
  return (place < 26 ? "" : letters(Math.floor(place / 26) - 1)) + String.fromCodePoint(65 + (place % 26));
}

/** @param {string} group */
export function badge(group) {
  const known = badges.get(group) ?? { colour: COLOURS[badges.size % COLOURS.length], tag: letters(badges.size) };
  badges.set(group, known);
  return known;
}

export function forgetBadges() {
  badges.clear();
}

/**
 * @template {HTMLElement} T
 * @param {T} element
 * @param {string} group
 */
export function coloured(element, group) {
  element.style.setProperty("--colour", badge(group).colour);
  return element;
}

/** @param {Holder} group */
export function labelled(group) {
  return group === null ? ["nobody"] : [coloured(make("i", "cell tag", badge(group).tag), group), group];
}
