// Builds the page's elements. Text only ever becomes a text node, so nothing from the controller is read as HTML.

/** @typedef {Node | string} Child */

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
 * Replaces an element's content, unless it is the same. That keeps a selection, and a screen reader quiet.
 * @param {string} id
 * @param {Child[]} children
 */
export function fill(id, ...children) {
  const element = byId(id);
  const next = /** @type {HTMLElement} */ (element.cloneNode());
  next.append(...children);
  if (!next.isEqualNode(element)) {
    element.replaceChildren(...next.childNodes);
  }
}

/**
 * A column that is empty in every row is left out.
 * @param {string[]} titles
 * @param {(Child | Child[])[][]} rows
 */
export function table(titles, rows) {
  const used = [...titles.keys()].filter((column) => rows.some((row) => row[column] !== ""));
  const head = make("tr", "", ...used.map((column) => make("th", "", titles[column])));
  const body = rows.map((row) => make("tr", "", ...used.map((column) => make("td", "", ...[row[column]].flat()))));
  return make("table", "", make("thead", "", head), make("tbody", "", ...body));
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
