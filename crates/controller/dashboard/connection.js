// Says when what is on show may be out of date, and asks for a token when one is needed.

import { Refusal, explain, hasToken, useToken } from "./api.js";
import { byId, fill, onSubmit } from "./dom.js";

const PING_MS = 1000;
const PING_TIMEOUT_MS = 3000;

/** Why the last refresh failed, or null. @type {unknown} */
let failure = null;
/** A refresh may take long and be well, so a stopped node is noticed by pings. */
let isSilent = false;
/** @type {Date | null} */
let lastHeard = null;

function draw() {
  const needsToken = failure instanceof Refusal && failure.code === "unauthenticated";
  const isStale = !needsToken && (isSilent || failure !== null);
  const since = lastHeard ? ` What you see is stale: it is from ${lastHeard.toLocaleTimeString()}.` : "";
  fill("trouble", isStale ? `✕\u2002${explain(isSilent ? null : failure)}${since} Trying again…` : "");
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
 * Takes the result of a refresh, which is null if it went well. Tells whether it failed.
 * @param {unknown} error
 */
export function report(error) {
  failure = error;
  if (error === null) lastHeard = new Date();
  draw();
  return error !== null;
}

async function ping() {
  if (!document.hidden) {
    const signal = AbortSignal.timeout(PING_TIMEOUT_MS);
    isSilent = await fetch("healthz", { signal, cache: "no-store" }).then(() => false, () => true);
    draw();
  }
  setTimeout(ping, PING_MS);
}

/** @param {() => void} onNewToken */
export function startConnection(onNewToken) {
  onSubmit("sign-in", () => {
    const token = /** @type {HTMLInputElement} */ (byId("token")).value.trim();
    // Nothing else can be sent in a header.
    const odd = token.match(/[^ -~]/u)?.[0];
    fill("sign-in-reason", odd ? `A token has only ASCII characters, and this has “${odd}”. Paste it again.` : "");
    if (odd) return;
    failure = null;
    useToken(token);
    onNewToken();
  });
  byId("sign-out").addEventListener("click", () => {
    useToken(null);
    location.reload();
  });
  setTimeout(ping, PING_MS);
}
