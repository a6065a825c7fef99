// What Gradio's message box lacks: a drop anywhere, pasted videos, and keys that do what one expects.

import { dropped } from "./dropped.js";
import { around, attach, find } from "./gradio.js";

const MOST_FROM_FOLDER = 50;

/** @param {Event} event */
function takeOver(event) {
  event.preventDefault();
  event.stopPropagation();
}

/** @param {Iterable<File>} files */
mull.attach = (files) => {
  mull.showTab("chat");
  attach(files);
};

/**
 * Hands dropped or pasted files to whatever is in front: the bench, the dialog of an edit, or the message box.
 * @param {DataTransfer} transfer
 */
async function receive(transfer) {
  if (document.querySelector("#page[data-tab=bench]")) return mull.tell("drop", dropped(transfer));
  if (document.querySelector("#page[data-tab=projects]")) return mull.tell("drop-in-project", dropped(transfer));
  const most = Math.max(transfer.files.length, MOST_FROM_FOLDER);
  const found = await dropped(transfer, most);
  const files = found
    .sort(([a], [b]) => (a.includes("/") && b.includes("/") ? a.localeCompare(b) : 0))
    .map(([, file]) => file);
  if (!files.length || files.length > most) {
    const tooMany = `A message takes up to ${most} files of a folder: choose some, or ask about each in the bench.`;
    mull.showTab("chat");
    mull.tell("trouble", files.length ? tooMany : "That folder holds no files.");
  } else if (document.querySelector("#chats dialog.editing[open]")) mull.tell("attach-to-edit", files);
  else mull.attach(files);
}

/** @param {boolean} shown */
function showDropZone(shown) {
  document.body.classList.toggle("dropping", shown);
}

/** @param {DragEvent} event */
function dragOver(event) {
  if (!event.dataTransfer?.types.includes("Files")) return;
  takeOver(event);
  showDropZone(true);
}

mull.listen("dragenter", dragOver);
mull.listen("dragover", dragOver);
mull.listen("dragleave", (event) => {
  if (!event.relatedTarget) showDropZone(false);
});
mull.listen("drop", (event) => {
  showDropZone(false);
  if (!event.dataTransfer?.types.includes("Files")) return;
  takeOver(event);
  receive(event.dataTransfer);
});
mull.listen("paste", (event) => {
  const pasted = event.clipboardData;
  if (!pasted) return;
  // Office programs add a picture of the text that was copied; the text is what was meant.
  if (pasted.types.includes("text/plain") && pasted.types.includes("text/html")) {
    event.stopPropagation();
  } else if (pasted.files.length) {
    takeOver(event);
    receive(pasted);
  }
});

/**
 * An Enter that only confirms an IME's choice must not send.
 * @param {KeyboardEvent} event
 */
function enter(event) {
  const confirmsAnIme = event.isComposing || event.keyCode === 229;
  if (event.key === "Enter" && confirmsAnIme && around("textBox", event.target)) event.stopPropagation();
}

mull.listen("keydown", enter);
mull.listen("keypress", enter);
mull.listen("click", (event) => {
  // Stop takes the place of Send, and would get the second half of a double click.
  if (around("stop", event.target) && event.detail > 1) event.stopPropagation();
});

// Esc closes what lies over the page, or else stops the reply.
mull.listen("keydown", ({ key, isComposing, target }) => {
  const inSearch = target instanceof HTMLInputElement && target.type === "search";
  if (key !== "Escape" || isComposing || inSearch) return;
  if (document.querySelector("dialog[open], :popover-open")) return;
  const drawer = /** @type {HTMLElement | null} */ (document.querySelector("[data-drawer] #chats .shade"));
  const leavesSettings = target instanceof Element && target.closest("#settings");
  (find("closeSettings") ?? drawer ?? find("stop"))?.click();
  const opener = /** @type {HTMLElement} */ (document.querySelector("#header .open-settings"));
  if (leavesSettings) requestAnimationFrame(() => opener.focus()); // a narrow header hides it while Settings is open
});
