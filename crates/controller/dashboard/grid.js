// The shard grid. It never has more than 1,024 cells: in a larger map a cell is a run of shards, and picking it
// zooms in on them. So any shard of the largest map is two picks away.

import { colourOf, tagOf } from "./badges.js";
import { byId, make } from "./dom.js";
import { count, labelOf, nameOf, number } from "./words.js";

const MAX_CELLS = 1024;
const grid = byId("grid");

/** @type {Scene | null} */
let scene = null;
/** The group whose shards stand out, and whether a cell's colour is its load instead of its holder. @type {GridView} */
let view = { group: null, byLoad: false };
/** The first shard of the run that is zoomed in on. @type {number | null} */
let zoom = null;
/** @type {number | null} */
let picked = null;
/** The one cell that Tab stops at. */
let cursor = 0;

/** The shards on show, and how many of them a cell stands for. */
function extent() {
  const shards = scene?.holders.length ?? 0;
  if (zoom !== null) {
    return { start: zoom, end: Math.min(zoom + MAX_CELLS, shards), per: 1 };
  }
  return { start: 0, end: shards, per: 2 ** Math.max(0, Math.ceil(Math.log2(shards / MAX_CELLS))) };
}

/**
 * @param {Scene} scene
 * @param {number} start
 * @param {number} end
 */
function survey({ holders, moving, pins, failing, loads }, start, end) {
  /** @type {Map<Holder, number>} */
  const shares = new Map();
  const found = { holder: holders[start], moves: 0, pinned: 0, fails: 0, load: 0 };
  for (let shard = start; shard < end; shard++) {
    const share = (shares.get(holders[shard]) ?? 0) + 1;
    shares.set(holders[shard], share);
    if (share > (shares.get(found.holder) ?? 0)) found.holder = holders[shard];
    found.moves += Number(moving.has(shard));
    found.pinned += Number(pins.has(shard));
    found.fails += Number(failing.has(shard));
    found.load = Math.max(found.load, loads?.[shard] ?? 0);
  }
  return { ...found, mixed: shares.size > 1, isPicked: view.group === null || shares.has(view.group) };
}

/**
 * From pale yellow to deep red. The root spreads out the many small loads.
 * @param {number} fraction
 */
function heat(fraction) {
  return `color-mix(in oklch, var(--hot) ${Math.round(100 * Math.sqrt(fraction))}%, var(--cold))`;
}

/**
 * @param {HTMLElement} cell
 * @param {Scene} scene
 * @param {[number, number]} shards From the first, up to the second.
 * @param {number} peak The highest load of any shard.
 */
function paint(cell, scene, [start, end], peak) {
  const { holder, mixed, moves, pinned, fails, load, isPicked } = survey(scene, start, end);
  const [isOne, other] = [end - start === 1, scene.moving.get(start) ?? null];
  const dim = !isPicked || (scene.note !== "" && scene.moving.size > 0 && moves === 0);
  const marks = { cell: true, empty: holder === null, moving: moves > 0, pinned: pinned > 0, failing: fails > 0, mixed, dim };
  cell.className = Object.entries(marks).flatMap(([mark, applies]) => (applies ? [mark] : [])).join(" ");
  cell.style.setProperty("--colour", view.byLoad ? heat(load / peak) : holder === null ? null : colourOf(holder));
  cell.style.setProperty("--other", other === null ? null : colourOf(other));

  const facts = isOne
    ? [`Shard ${labelOf(scene, start)}: ${nameOf(holder)}`, moves && `${scene.note ? "from" : "target"} ${nameOf(other)}`, pinned && "pinned", fails && "failing"]
    : [`Shards ${start} to ${end - 1}: ${mixed ? "mostly " : ""}${nameOf(holder)}`, moves && `${moves} moving`, pinned && `${pinned} pinned`, fails && `${fails} failing`];
  cell.title = [...facts, view.byLoad && `load ${isOne ? "" : "up to "}${number(load)}`].filter(Boolean).join(", ");
  cell.ariaLabel = cell.title;
  cell.ariaPressed = String(picked !== null && start <= picked && picked < end);

  const isLarge = grid.className === "large";
  const text = holder === null ? "–" : !isLarge ? tagOf(holder) : view.byLoad ? `${holder} · ${number(load)}` : holder;
  const parts = isLarge || grid.className === "medium" ? [scene.names?.[start] === null ? "unused" : labelOf(scene, start), text] : [text];
  // Only when they differ: a click that began on the old ones would be lost.
  if (cell.textContent !== parts.join("")) {
    cell.replaceChildren(...parts.map((part, place) => make(place < parts.length - 1 ? "small" : "span", "", part)));
  }
}

function draw() {
  if (scene === null) return;
  const { start, end, per } = extent();
  const cells = Math.ceil((end - start) / per);
  grid.className = cells <= 24 ? "large" : cells <= 128 ? "medium" : cells <= 512 ? "small" : "tiny";
  const peak = (view.byLoad && scene.loads?.reduce((most, load) => Math.max(most, load), 0)) || 1;
  cursor = Math.max(0, Math.min(cursor, cells - 1));
  while (grid.children.length > cells) grid.lastElementChild?.remove();
  for (let place = 0; place < cells; place++) {
    const cell = /** @type {HTMLElement} */ (grid.children[place] ?? grid.appendChild(make("button", "")));
    cell.tabIndex = place === cursor ? 0 : -1;
    paint(cell, scene, [start + place * per, Math.min(start + (place + 1) * per, end)], peak);
  }
  byId("zoom-out").hidden = zoom === null;
  byId("heat").hidden = !view.byLoad;
  byId("peak").textContent = number(peak);
  byId("moving-means").textContent = scene.note ? "moved" : "being handed off";
  byId("scale").textContent =
    per > 1
      ? `A cell is ${count(per, "shard")}, and round if they have several holders. Pick one to zoom in.`
      : cells === 0 ? "" : `Shards ${number(start)} to ${number(end - 1)}. Pick one for its history.`;
}

/** @param {number} place */
function focus(place) {
  cursor = place;
  draw();
  /** @type {HTMLElement | undefined} */ (grid.children[cursor])?.focus();
}

/**
 * @param {Scene} next
 * @param {GridView} nextView
 */
export function showGrid(next, nextView) {
  scene = next;
  view = nextView;
  draw();
}

export function resetGrid() {
  [scene, zoom, picked, cursor] = [null, null, null, 0];
}

/**
 * Marks a shard, and brings it into view.
 * @param {number | null} shard
 */
export function pointAt(shard) {
  picked = shard;
  if (shard === null) return focus(cursor);
  zoomOn(shard);
}

/** @param {number} shard */
function zoomOn(shard) {
  zoom = (scene?.holders.length ?? 0) > MAX_CELLS ? shard - (shard % MAX_CELLS) : null;
  focus(shard - (zoom ?? 0));
}

function zoomOut() {
  const shard = (zoom ?? 0) + cursor;
  zoom = null;
  focus(Math.floor(shard / extent().per));
}

/** @param {(shard: number) => void} onPick */
export function startGrid(onPick) {
  byId("zoom-out").addEventListener("click", zoomOut);
  grid.addEventListener("click", ({ target }) => {
    const place = [...grid.children].findIndex((cell) => cell.contains(/** @type {Node} */ (target)));
    const { start, per } = extent();
    if (place >= 0) (per > 1 ? zoomOn : onPick)(start + place * per);
  });
  grid.addEventListener("keydown", (event) => {
    const [columns, cells] = [getComputedStyle(grid).gridTemplateColumns.split(" ").length, grid.children.length];
    const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns, Home: -cells, End: cells };
    const step = new Map(Object.entries(steps)).get(event.key);
    if (step !== undefined) {
      event.preventDefault();
      focus(Math.max(0, Math.min(cursor + step, cells - 1)));
    } else if (event.key === "Escape" && zoom !== null) {
      zoomOut();
    }
  });
}
