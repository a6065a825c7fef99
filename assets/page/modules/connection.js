// Every request of the page passes here, Gradio's too. So the page belongs to one account, and a server that is down
// is told of in plain words, for as long as it is down.

import { isEventAddress, isUpdatesAddress, isUploadAddress } from "./gradio.js";
import { endlessUpdates, expectUpdates } from "./updates.js";

const DOWN = "Mull does not answer: check that it is running, and try again.";
const RETRY_MILLISECONDS = 2000;
const { plainFetch } = mull;
const otherTabs = new BroadcastChannel(location.pathname);

/** The first account that the server answered for. */
let account = "";
/** Changes when the server is restarted. */
let start = "";
let problem = "";
let uploadBytes = Number.POSITIVE_INFINITY;
let retry = 0;

/** @param {string} now Why the page cannot reach its chats, or "" if it can. */
function report(now) {
  clearTimeout(retry);
  if (now === DOWN) retry = setTimeout(identify, RETRY_MILLISECONDS);
  if (now === problem) return;
  if (problem) {
    for (const line of document.querySelectorAll(".problem")) {
      if (line.textContent === problem) line.textContent = "";
    }
  }
  problem = now;
  document.body.classList.toggle("signed-out", Boolean(now) && now !== DOWN);
  mull.tell("connection", now);
}

function startAfresh() {
  document.body.hidden = true;
  location.replace("./");
}

/**
 * A refusal in the shape that the caller shows.
 * @param {string} address
 * @param {string} message
 * @param {number} status
 */
function refusal(address, message, status) {
  const isChatExport = address.includes("/export/") && !address.includes("/page/");
  if (isUploadAddress(address) || isChatExport) return new Response(message, { status });
  return Response.json({ problem: message, detail: message }, { status });
}

/** @param {Response} refused */
async function reasonOf(refused) {
  const text = await refused.clone().text();
  return text.startsWith("{") ? String(JSON.parse(text).detail) : text;
}

/** @param {Response} response */
async function learnFrom(response) {
  if (response.status === 401) report(await reasonOf(response));
  const answeredFor = response.headers.get("Mull-Account");
  if (!answeredFor) return;
  if (!account) otherTabs.postMessage("arrived");
  account ||= answeredFor;
  if (answeredFor !== account) return startAfresh();
  const startedAt = response.headers.get("Mull-Start") ?? "";
  if (start && start !== startedAt) mull.tell("restarted");
  start = startedAt;
  report("");
}

/**
 * @param {RequestInfo | URL} input
 * @param {RequestInit} options
 */
async function send(input, options = {}) {
  const address = new URL(input instanceof Request ? input.url : input, document.baseURI);
  if (address.origin !== location.origin) return plainFetch(input, options);
  if (options.body instanceof FormData) {
    const bytes = [...options.body.values()].reduce((sum, part) => sum + (part instanceof Blob ? part.size : 0), 0);
    const tooMuch = `This is ${mull.bytes(bytes)}, and this server takes ${mull.bytes(uploadBytes)}: attach less.`;
    if (bytes > uploadBytes) return refusal(address.pathname, tooMuch, 413);
  }
  const headers = new Headers(options.headers ?? (input instanceof Request ? input.headers : {}));
  if (account) headers.set("Mull-Account", account);
  const response = await plainFetch(input, { ...options, headers }).catch((error) => {
    if (error.name === "AbortError") throw error;
    return null;
  });
  // Mull sends this policy with all that it answers, so an error without it comes from a proxy.
  if (!response || (response.status >= 500 && !response.headers.has("Content-Security-Policy"))) {
    report(DOWN);
    return refusal(address.pathname, DOWN, 502);
  }
  await learnFrom(response);
  return response;
}

window.fetch = async (input, options = {}) => {
  const address = input instanceof Request ? input.url : String(input);
  if (isUpdatesAddress(address)) return endlessUpdates(new Request(input, options), send);
  const response = await send(input, options);
  if (!isEventAddress(address)) return response;
  if (response.ok) await expectUpdates(response);
  // Gradio shows why an event was refused, but does not tell the script that waits for the outcome.
  else mull.tell("refused", await reasonOf(response));
  return response;
};

async function identify() {
  const who = await mull.call("who").catch(() => null);
  if (!who) return;
  uploadBytes = who.upload_bytes;
  mull.tell("who", who);
}

otherTabs.onmessage = ({ data }) => (data === "signed-out" ? startAfresh() : identify());
mull.hear("signed-out", () => {
  otherTabs.postMessage("signed-out");
  startAfresh();
});
addEventListener("focus", identify);
identify();
