// Builds the page's elements. Text only ever becomes a text node, so nothing from the controller is read as HTML.

import { number } from "./words.js";

/** @typedef {Node | string} Child */

const SIGNS = { good: "✓", warn: "◐", bad: "✕", quiet: "○" };

/**
 * @template {HTMLElement} [T=HTMLElement]
 * @param {string} id
 * @returns {T}
 */
export function byId(id) {
  return /** @type {T} */ (document.getElementById(id));
}

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {string} className
 * @param {Child[]} children
 */
export function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

/**
 * @param {string} href
 * @param {Child[]} children
 */
export function link(href, ...children) {
  return Object.assign(make("a", "", ...children), { href });
}

/**
 * A mood shows as a sign as well as a colour.
 * @param {Mood} mood
 * @param {string} text
 */
export function signed(mood, text) {
  return make("span", mood, `${SIGNS[mood]}\u2002${text}`);
}

/**
 * @param {string} id
 * @param {Mood} mood
 * @param {string} text
 */
export function showVerdict(id, mood, text) {
  byId(id).className = `verdict ${mood}`;
  fill(id, signed(mood, text));
}

/**
 * @param {Node} old
 * @param {Node} next
 */
function update(old, next) {
  if (old.isEqualNode(next)) return;
  const isAlike = old.childNodes.length === next.childNodes.length && old.cloneNode().isEqualNode(next.cloneNode());
  if (isAlike) {
    Array.from(next.childNodes).forEach((child, place) => update(old.childNodes[place], child));
  } else {
    old.parentNode?.replaceChild(next, old);
  }
}

/**
 * Replaces only the parts of an element's content that differ. That keeps a selection, the focus and a click that has
 * begun, and a screen reader quiet.
 * @param {string} id
 * @param {Child[]} children
 */
export function fill(id, ...children) {
  const element = byId(id);
  const next = make("div", "", ...children.filter((child) => child !== ""));
  const focused = element.contains(document.activeElement) ? document.activeElement : null;
  if (element.childNodes.length === next.childNodes.length) {
    Array.from(next.childNodes).forEach((child, place) => update(element.childNodes[place], child));
  } else {
    element.replaceChildren(...next.childNodes);
  }
  if (focused instanceof HTMLAnchorElement && focused !== document.activeElement) {
    [...element.querySelectorAll("a")].find(({ href }) => href === focused.href)?.focus({ preventScroll: true });
  }
}

/**
 * A column that is empty in every row is left out. Each cell has its title, for windows too narrow for columns.
 * @param {string[]} titles
 * @param {(Child | Child[])[][]} rows
 */
export function table(titles, rows) {
  const used = [...titles.keys()].filter((column) => rows.some((row) => row[column] !== ""));
  /**
   * @param {(Child | Child[])[]} row
   * @param {number} column
   */
  const cell = (row, column) => {
    const element = make("td", "", ...[row[column]].flat().filter((child) => child !== ""));
    element.dataset.title = titles[column];
    return element;
  };
  const head = make("tr", "", ...used.map((column) => make("th", "", titles[column])));
  const body = rows.map((row) => make("tr", "", ...used.map((column) => cell(row, column))));
  return make("table", "", make("thead", "", head), make("tbody", "", ...body));
}

/** Shows the start of a long list, and more of it each time that a button is pressed. */
export class Pages {
  #button;
  #shown;

  /**
   * @param {string} buttonId
   * @param {number} size
   * @param {() => void} redraw
   */
  constructor(buttonId, size, redraw) {
    this.#button = buttonId;
    this.#shown = size;
    byId(buttonId).addEventListener("click", () => {
      this.#shown *= 4;
      redraw();
    });
  }

  /**
   * @template T
   * @param {T[]} items
   */
  of(items) {
    byId(this.#button).hidden = items.length <= this.#shown;
    fill(this.#button, `Show more (${number(Math.max(0, items.length - this.#shown))} left)`);
    return items.slice(0, this.#shown);
  }
}

/** @param {string} id */
export function typed(id) {
  return /** @type {HTMLInputElement} */ (byId(id)).value.trim();
}

/** @param {string} id */
export function reveal(id) {
  byId(id).scrollIntoView({ block: "nearest" });
}

/**
 * @param {string} id
 * @param {() => void} action
 */
export function onSubmit(id, action) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}
