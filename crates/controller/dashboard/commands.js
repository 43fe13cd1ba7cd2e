// Commands for the reader to run, against the controller that served the page.

import { make } from "./dom.js";

const DEFAULT_ENDPOINT = "127.0.0.1:7400";

/** @param {string} word */
function quoted(word) {
  return /^[\w=,:./-]+$/.test(word) ? word : `'${word.replaceAll("'", String.raw`'\''`)}'`;
}

/** @param {string[]} words Those after `shardwright`. */
export function command(words) {
  const isSecure = location.protocol === "https:";
  const endpoint = `${location.hostname}:${location.port || (isSecure ? 443 : 80)}`;
  const options = endpoint === DEFAULT_ENDPOINT ? [] : ["--endpoints", endpoint];
  const end = words.includes("--") ? words.indexOf("--") : words.length;
  const code = make("code", "command", ["shardwright", ...words.toSpliced(end, 0, ...options)].map(quoted).join(" "));
  return isSecure ? [code, make("p", "quiet", "It needs --tls-ca, or SHARDWRIGHT_TLS_CA.")] : [code];
}
