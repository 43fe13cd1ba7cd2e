// Requests to the controller that served the page. The only POST is a dry run.

const TIMEOUT_MS = 20_000;

/** The controller answered with an error. */
export class Refusal extends Error {
  /**
   * @param {{code: string, message: string, help?: string}} error
   * @param {string | null} token The one that the request was sent with.
   */
  constructor({ code, message, help }, token) {
    super(help ? `${message}; ${help}` : message);
    this.code = code;
    this.token = token;
  }

  /** Whether it is about a token that has been replaced since. */
  get isOutdated() {
    return this.code === "unauthenticated" && this.token !== sessionStorage.getItem("token");
  }
}

/** @param {string | null} token Null signs out. */
export function useToken(token) {
  if (token === null) sessionStorage.removeItem("token");
  else sessionStorage.setItem("token", token);
}

export function hasToken() {
  return sessionStorage.getItem("token") !== null;
}

/**
 * @template T
 * @param {string} path
 * @param {RequestInit} [options]
 * @returns {Promise<T>}
 */
export async function ask(path, options) {
  const token = sessionStorage.getItem("token");
  const headers = new Headers(token === null ? {} : { authorization: `Bearer ${token}` });
  const response = await fetch(`v1/${path}`, { ...options, headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
  const body = await response.json();
  if (!response.ok) {
    throw new Refusal(body.error, token);
  }
  return body;
}

/**
 * What went wrong, as a sentence. Whatever is not the controller's own answer means that it could not be reached.
 * @param {unknown} error
 */
export function explain(error) {
  if (!(error instanceof Refusal)) return `Lost the controller at ${location.host}.`;
  return `${error.message.charAt(0).toUpperCase()}${error.message.slice(1)}.`;
}

/**
 * @param {string} map
 * @param {string} route
 * @param {Record<string, number | null>} [query] A null is left out.
 */
export function pathOf(map, route, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== null);
  return `maps/${encodeURIComponent(map)}/${route}?${given.map(([name, value]) => `${name}=${value}`).join("&")}`;
}

/**
 * @param {string} map
 * @param {string} route
 * @param {number} version
 * @param {object} change
 * @returns {Promise<Plan>}
 */
export function dryRun(map, route, version, change) {
  const path = `${pathOf(map, route, { if_version: version })}&dry_run=true&strict=true`;
  return ask(path, { method: "POST", body: JSON.stringify(change) });
}
