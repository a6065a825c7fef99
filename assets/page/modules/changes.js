// The page's one open stream. The server sends a version for each topic, and this tells the other scripts of each new
// one, as "model-changed", "run-changed" and "downloads-changed". So none of them has to keep asking.

import "./connection.js";
import { linesOf } from "./lines.js";

const REOPEN_MILLISECONDS = 1000;
const RENEW_MILLISECONDS = 5 * 60 * 1000;

/** @type {Record<string, string> | undefined} */
let known;
/** The id of the temporary chat that is shown. The server erases it when no stream has named it for an hour. */
let temporaryChat = "";
/** Whether the page is signed out, or the server is down. `connection.js` says when that is over. */
let cutOff = false;
/** @type {AbortController | undefined} */
let current;

/** @param {Record<string, string>} versions */
function tellOfChanges(versions) {
  const before = known ?? versions; // the page has only just fetched what it shows
  known = versions;
  for (const [topic, version] of Object.entries(versions)) {
    if (version !== before[topic]) mull.tell(`${topic}-changed`);
  }
}

/**
 * `EventSource` would bypass `connection.js`, which ties each request to the page's account.
 * @param {AbortSignal} signal
 */
async function listen(signal) {
  const response = await fetch(`page/changes?temporary=${temporaryChat}`, { signal });
  if (!response.ok || !response.body) {
    known ??= {}; // anything may change before a stream is open
    return;
  }
  for await (const line of linesOf(response.body)) {
    if (line.startsWith("data:")) tellOfChanges(JSON.parse(line.slice("data:".length)));
    if (document.hidden) return;
  }
}

/**
 * A browser gives a server only six connections, so a hidden tab holds no stream. With a temporary chat, it opens one
 * for a moment now and then, which renews the chat.
 */
async function reopen() {
  current?.abort();
  if (document.hidden) known ??= {};
  if (document.hidden && !temporaryChat) return;
  current = new AbortController();
  const { signal } = current;
  await listen(signal).catch(() => {}); // it was aborted above, or it broke off
  const wait = document.hidden ? RENEW_MILLISECONDS : REOPEN_MILLISECONDS;
  setTimeout(() => {
    if (!signal.aborted && !cutOff) reopen();
  }, wait);
}

mull.follow("chats", (/** @type {{ temporary: string | null }} */ { temporary }) => {
  if (temporaryChat === (temporary ?? "")) return;
  temporaryChat = temporary ?? "";
  reopen();
});
mull.hear("connection", (problem) => {
  cutOff = Boolean(problem);
  if (!cutOff) reopen();
});
document.addEventListener("visibilitychange", reopen);
reopen();
