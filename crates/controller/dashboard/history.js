// A list of versions, newest first, that grows at both ends: of a whole map, or of one shard.

import { ask, pathOf } from "./api.js";
import { byId, make } from "./dom.js";
import { summary, time } from "./words.js";

const PAGE = 20;

export class History {
  #list;
  #olderButton;
  #onPick;
  /** @type {{map: string, shard: number | null, newest: number, next: number | null} | null} */
  #open = null;

  /**
   * @param {string} listId
   * @param {string} olderId
   * @param {(version: Version) => void} onPick
   */
  constructor(listId, olderId, onPick) {
    this.#list = byId(listId);
    this.#olderButton = byId(olderId);
    this.#onPick = onPick;
    // If that fails, so will the next refresh, which says why.
    this.#olderButton.addEventListener("click", () => this.#older().catch(() => {}));
  }

  /**
   * @param {string} map
   * @param {number | null} shard
   */
  open(map, shard) {
    this.close();
    this.#open = { map, shard, newest: 0, next: null };
  }

  close() {
    this.#open = null;
    this.#list.replaceChildren();
    this.#olderButton.hidden = true;
  }

  /**
   * Adds the versions up to `newest`. If it has missed more than a page of them, it starts again.
   * @param {number} newest
   */
  async catchUp(newest) {
    const [open, known] = [this.#open, this.#open?.newest ?? newest];
    if (open === null || newest <= known) return;
    const startsAgain = known === 0 || newest - known > PAGE || this.#list.children.length > 50 * PAGE;
    const page = await this.#fetch(open, newest + 1, startsAgain ? PAGE : newest - known);
    if (this.#open !== open || open.newest !== known) return;
    open.newest = newest;
    if (startsAgain) {
      this.#list.replaceChildren();
      this.#extend(open, page);
    } else {
      this.#list.prepend(...page.events.filter(({ version }) => version > known).map((it) => this.#item(it)));
    }
  }

  async #older() {
    const [open, before] = [this.#open, this.#open?.next ?? null];
    if (open === null || before === null) return;
    const page = await this.#fetch(open, before, PAGE);
    if (this.#open === open && open.next === before) this.#extend(open, page);
  }

  /** @param {number} oldest The first version that has not been compacted. */
  trim(oldest) {
    for (const button of this.#list.querySelectorAll("button")) {
      if (Number(button.value) < oldest) button.parentElement?.remove();
    }
    if ((this.#open?.next ?? Infinity) <= oldest) this.#olderButton.hidden = true;
  }

  /** @param {string | null} version */
  mark(version) {
    for (const button of this.#list.querySelectorAll("button")) {
      button.ariaPressed = String(button.value === version);
    }
  }

  /**
   * @param {{map: string, shard: number | null}} subject
   * @param {number} before
   * @param {number} limit
   * @returns {Promise<HistoryPage>}
   */
  #fetch({ map, shard }, before, limit) {
    return ask(pathOf(map, "history", { shard, before, limit }));
  }

  /**
   * @param {{next: number | null}} open
   * @param {HistoryPage} page
   */
  #extend(open, { events, next }) {
    open.next = next;
    this.#olderButton.hidden = next === null;
    this.#list.append(...events.map((it) => this.#item(it)));
  }

  /** @param {Version} version */
  #item(version) {
    const why = [time(version.unix_millis), version.actor, version.reason && `“${version.reason}”`];
    const parts = [make("b", "", `v${version.version}`), make("span", "", summary(version))];
    const button = make("button", "", ...parts, make("span", "quiet", why.filter(Boolean).join(" · ")));
    button.value = String(version.version);
    button.addEventListener("click", () => this.#onPick(version));
    return make("li", "", button);
  }
}
