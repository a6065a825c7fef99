// Has the server listen to the draft's clips and recordings, one at a time. It goes on only while this reads its answer.

import { linesOf } from "./lines.js";

/** @typedef {{ path: string, span?: number[] | null }} Unheard */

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
  if (!response.ok || !response.body) return;
  for await (const line of linesOf(response.body)) {
    const progress = JSON.parse(line);
    mull.tell(progress.done ? "heard" : "listening", { path: upload.path, ...progress });
  }
}

// The tray names the first of its files that is still unheard, or none.
mull.follow("unheard", (/** @type {Unheard | null} */ upload) => {
  const key = JSON.stringify(upload);
  if (key === current?.key) return;
  current?.stop.abort();
  current = { key, stop: new AbortController() };
  if (upload) listen(upload, current.stop.signal).catch(() => {}); // it was stopped, or the server is down
});
