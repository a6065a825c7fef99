// The message box holds a draft for each chat, which the server keeps. Only this module empties or fills the box, and
// it takes out no more than the server has confirmed, so what is typed or attached meanwhile stays. A save says what
// the box held before, so that the server can keep what another tab has written since.

import { fileData, find } from "./gradio.js";

/** @typedef {import("./choosing.js").Choice} Choice */
/** @typedef {{ path: string, orig_name: string, choice?: Choice }} Upload */
/** @typedef {{ text: string, files: ({ path: string } & Choice)[] }} Draft */
/** @typedef {{ id: string, text: string, paths: string[] }} Sent */
/** @typedef {{ open: string | null, temporary: string | null, openings: number, sent: Sent | null }} Chats */

const SAVE_MILLISECONDS = 400;
const MOST_KEEPALIVE_BYTES = 60_000; // browsers refuse more from a page that is closing
const box = () => /** @type {HTMLTextAreaElement} */ (find("textBox"));

/** @type {Upload[]} */
let files = [];
/** @type {Record<string, Choice>} */
let choices = {};
/** Whether Gradio has yet to take `files`. Until then, it reports the old ones. */
let boxIsBehind = false;
/** Whose draft the box holds. It is "" in a temporary chat, and until the kept draft has been fetched. */
let key = "";
/**
 * What this page last saved or restored under that key.
 * @type {Draft}
 */
let saved = { text: "", files: [] };
/** @type {Chats | undefined} */
let chats;
let openings = -1;
let lastSent = "";
let timer = 0;
let work = Promise.resolve();

/** A chat that is not yet begun has no id, so each browser has a key of its own for it. */
const NEW_CHAT = (() => {
  const fresh = `new-${crypto.getRandomValues(new Uint32Array(2)).join("")}`;
  try {
    localStorage.mullDraft ??= fresh;
    return String(localStorage.mullDraft);
  } catch {
    return fresh; // the page is in a frame that may store nothing
  }
})();

/**
 * Runs one step at a time, so that saves reach the server in order.
 * @param {() => Promise<void>} step
 */
function inTurn(step) {
  work = work.then(step).then(
    () => mull.tell("unsaved", ""),
    (error) => mull.tell("unsaved", error.message),
  );
}

/** @param {string} text */
function setText(text) {
  if (box().value === text) return;
  box().value = text;
  box().dispatchEvent(new Event("input", { bubbles: true }));
}

/** @param {Upload[]} uploads */
function setFiles(uploads) {
  if (!uploads.length && !files.length) return;
  const restored = Object.fromEntries(uploads.flatMap(({ path, choice }) => (choice ? [[path, choice]] : [])));
  files = uploads.map(({ path, orig_name }) => fileData(path, orig_name));
  boxIsBehind = true;
  mull.tell("set-draft", { ...choices, ...restored });
}

/** Gradio calls this for the box's new value, after "set-draft". */
mull.nextDraft = () => {
  boxIsBehind = false;
  return { text: box().value, files };
};

/** @returns {Draft} */
function draft() {
  return { text: box().value, files: files.map(({ path }) => ({ path, ...choices[path] })) };
}

/** The key of the chat that is shown. Until the box has followed there, nothing in it is saved. */
function wantedKey() {
  return !chats || chats.temporary ? "" : (chats.open ?? NEW_CHAT);
}

const isUnsaved = () => key && key === wantedKey() && JSON.stringify(draft()) !== JSON.stringify(saved);

async function save() {
  if (!isUnsaved()) return;
  const now = draft();
  await mull.call(`drafts/${key}`, { ...now, before: saved });
  saved = now;
}

/**
 * @param {Upload[]} uploads
 * @returns {Draft["files"]}
 */
const asSaved = (uploads) => uploads.map(({ path, choice }) => ({ path, ...choice }));

function saveSoon() {
  clearTimeout(timer);
  timer = setTimeout(inTurn, SAVE_MILLISECONDS, save);
}

/** A draft stays with a chat that the user leaves. If the chat only gets or loses its id, the draft comes along. */
async function followChat() {
  if (!chats) return;
  const wanted = wantedKey();
  const left = openings >= 0 && openings !== chats.openings;
  openings = chats.openings;
  if (wanted !== key) {
    const before = draft();
    const leftKey = key;
    key = ""; // even if this fails, what is typed from here on is never saved for the chat that was left
    if (leftKey) await mull.call(`drafts/${leftKey}`, { ...(left && before), before: saved, leaving: left });
    if (left) takeOut(before.text, new Set(before.files.map(({ path }) => path)));
  }
  if (wanted === key) return;
  const kept = await mull.call(`drafts/${wanted}/restore`, {});
  setText([kept.text, box().value].filter(Boolean).join("\n"));
  if (kept.files.length) setFiles([...kept.files, ...files]);
  key = wanted;
  saved = { text: kept.text, files: asSaved(kept.files) };
  await save();
}

/**
 * @param {string} text
 * @param {Set<string>} paths
 */
function takeOut(text, paths) {
  if (box().value.startsWith(text)) setText(box().value.slice(text.length));
  if (paths.size) setFiles(files.filter(({ path }) => !paths.has(path)));
}

mull.follow("chats", (/** @type {Chats} */ now) => {
  chats = now;
  if (now.sent && now.sent.id !== lastSent) {
    lastSent = now.sent.id;
    takeOut(now.sent.text, new Set(now.sent.paths));
    saveSoon();
  }
  inTurn(followChat);
});
mull.follow("draft", (/** @type {Upload[]} */ now) => {
  if (!boxIsBehind) files = now;
  saveSoon();
});
mull.hear("remove-upload", (/** @type {string} */ path) => takeOut("", new Set([path])));
mull.hear("dictated", (/** @type {string} */ words) => {
  const before = box().value;
  setText(before + (/\S$/.test(before) ? " " : "") + words);
  box().focus();
});
mull.hear("chosen", (now) => {
  choices = now;
  saveSoon();
});
mull.hear("connection", (problem) => {
  if (problem) return;
  inTurn(followChat);
  inTurn(save);
});
// A restart erases all uploads, so the box gets the draft's copies in their place.
mull.hear("restarted", () =>
  inTurn(async () => {
    if (!key || !files.length) return;
    await save();
    const kept = await mull.call(`drafts/${key}/restore`, {});
    setFiles(kept.files);
    saved = { ...saved, files: asSaved(kept.files) };
  }),
);
addEventListener("pagehide", () => {
  if (!isUnsaved()) return;
  const body = JSON.stringify({ ...draft(), before: saved });
  const keepalive = new Blob([body]).size < MOST_KEEPALIVE_BYTES;
  fetch(`page/drafts/${key}`, { method: "POST", headers: { "Content-Type": "application/json" }, body, keepalive });
});
