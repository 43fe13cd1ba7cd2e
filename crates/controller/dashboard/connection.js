// Says when what is on show may be out of date, and asks for a token when one is needed.

import { Refusal, explain, hasToken, useToken } from "./api.js";
import { byId, fill, onSubmit } from "./dom.js";

const PING_MS = 1000;
const PING_TIMEOUT_MS = 3000;
/** What is on show is marked once the next refresh is this late. */
const LATE_MS = 5000;

/** Why the last refresh failed, or null. @type {unknown} */
let failure = null;
/** A refresh may take long and be well, so a stopped node is noticed by pings. This is when the last one failed. */
let silentAt = -1;
/** When the last refresh that went well began, and how long the next may take to follow it. */
let [refreshedAt, expectedMs] = [0, Infinity];
/** @type {Date | null} */
let lastHeard = null;

export function isOutOfDate() {
  return silentAt >= refreshedAt || performance.now() > refreshedAt + expectedMs + LATE_MS;
}

function draw() {
  const needsToken = failure instanceof Refusal && failure.code === "unauthenticated";
  const isStale = !needsToken && (isOutOfDate() || failure !== null);
  const since = lastHeard ? ` What you see is stale: it is from ${lastHeard.toLocaleTimeString()}.` : "";
  const cause = silentAt >= refreshedAt ? explain(null) : failure === null ? "The controller is slow to answer." : explain(failure);
  fill("trouble", isStale ? `✕\u2002${cause}${since} Trying again…` : "");
  byId("pages").classList.toggle("stale", isStale);
  byId("pages").hidden = needsToken;
  byId("sign-out").hidden = needsToken || !hasToken();
  if (needsToken && hasToken()) {
    fill("sign-in-reason", "That token is not known.");
    useToken(null);
  }
  const wasAsking = !byId("sign-in").hidden;
  byId("sign-in").hidden = !needsToken;
  if (needsToken && !wasAsking) byId("token").focus();
}

/**
 * Takes the result of a refresh.
 * @param {unknown} error Null if it went well.
 * @param {number} started By `performance.now()`.
 * @param {number} nextMs How long after that the next should have ended.
 */
export function report(error, started, nextMs) {
  if (error instanceof Refusal && error.isOutdated) return;
  failure = error;
  if (error === null) [refreshedAt, expectedMs, lastHeard] = [started, nextMs, new Date(Date.now() - (performance.now() - started))];
  draw();
}

/** @param {() => void} refresh */
async function ping(refresh) {
  if (!document.hidden) {
    const signal = AbortSignal.timeout(PING_TIMEOUT_MS);
    const isSilent = await fetch("healthz", { signal, cache: "no-store" }).then(() => false, () => true);
    if (isSilent) silentAt = performance.now();
    else if (isOutOfDate()) refresh();
    draw();
  }
  setTimeout(ping, PING_MS, refresh);
}

/** @param {() => void} refresh */
export function startConnection(refresh) {
  onSubmit("sign-in", () => {
    const token = /** @type {HTMLInputElement} */ (byId("token")).value.trim();
    // Nothing else can be sent in a header.
    const odd = token.match(/[^ -~]/u)?.[0];
    fill("sign-in-reason", odd ? `A token has only ASCII characters, and this has “${odd}”. Paste it again.` : "");
    if (odd) return;
    failure = null;
    useToken(token);
    refresh();
  });
  byId("sign-out").addEventListener("click", () => {
    useToken(null);
    location.reload();
  });
  setTimeout(ping, PING_MS, refresh);
}
