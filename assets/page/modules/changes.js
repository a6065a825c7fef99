// The page's one open stream. The server sends a version for each topic, and this tells the other scripts of each new
// one, as "model-changed", "run-changed" and "downloads-changed". So none of them has to keep asking.

import "./connection.js";

const REOPEN_MILLISECONDS = 1000;

/** @type {Record<string, string> | undefined} */
let known;
/** The id of the temporary chat that is shown. The server keeps it while a stream names it. */
let temporaryChat = "";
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
  if (!response.ok || !response.body) return; // the page is signed out or cut off; "connection" says when it is back
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  try {
    for (let read = await reader.read(); !read.done; read = await reader.read()) {
      const lines = (unfinished + read.value).split("\n");
      unfinished = lines.pop() ?? "";
      for (const line of lines) {
        if (line.startsWith("data:")) tellOfChanges(JSON.parse(line.slice("data:".length)));
      }
    }
  } finally {
    setTimeout(() => signal.aborted || reopen(), REOPEN_MILLISECONDS);
  }
}

/** A browser gives a server only six connections, so a hidden tab does without, unless its chat depends on it. */
function reopen() {
  current?.abort();
  if (document.hidden && !temporaryChat) return;
  current = new AbortController();
  listen(current.signal).catch(() => {}); // it was aborted here, or broke off and is opened again
}

mull.follow("chats", (/** @type {{ temporary: string | null }} */ { temporary }) => {
  if (temporaryChat === (temporary ?? "")) return;
  temporaryChat = temporary ?? "";
  reopen();
});
mull.hear("connection", (problem) => problem || reopen());
document.addEventListener("visibilitychange", reopen);
reopen();
