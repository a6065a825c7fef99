// Has the server listen to the draft's clips and recordings, one at a time. It goes on only while this reads its answer.

import { linesOf } from "./lines.js";

/** @typedef {{ path: string, span?: number[] | null }} Unheard */

const RETRY_MILLISECONDS = 3000;

/** @type {{ key: string, stop: AbortController } | undefined} */
let current;

/**
 * @param {Unheard} upload
 * @param {AbortSignal} signal
 */
async function listen(upload, signal) {
  const headers = { "Content-Type": "application/json" };
  const response = await fetch("page/uploads/listen", {
    method: "POST",
    headers,
    body: JSON.stringify(upload),
    signal,
  });
  if (!response.ok || !response.body) throw new Error(response.statusText);
  for await (const line of linesOf(response.body)) {
    const progress = JSON.parse(line);
    mull.tell(progress.done ? "heard" : "listening", { path: upload.path, ...progress });
    if (progress.done) return;
  }
  throw new Error("The answer was cut off.");
}

/**
 * Asks again until it has been heard, or is no longer wanted. The server may have been out of reach.
 * @param {Unheard} upload
 * @param {AbortSignal} signal
 */
async function keepListening(upload, signal) {
  while (!signal.aborted) {
    try {
      return await listen(upload, signal);
    } catch {
      await new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));
    }
  }
}

// The tray names the first of its files that is still unheard, or none.
mull.follow("unheard", (/** @type {Unheard | null} */ upload) => {
  const key = JSON.stringify(upload);
  if (key === current?.key) return;
  current?.stop.abort();
  current = { key, stop: new AbortController() };
  if (upload) keepListening(upload, current.stop.signal);
});
