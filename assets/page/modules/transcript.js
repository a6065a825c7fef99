// What Gradio's Chatbot lacks: buttons that act, copying a reply as written, and a voice for screen readers.

import { around, find, nameMessages } from "./gradio.js";
import { showPreview } from "./preview.js";
import { followReplies } from "./scrolling.js";
import { showSource } from "./source.js";
import { asCsv, asHtml } from "./tables.js";
import { copy, save } from "./taking.js";

/** @param {{ clip: string, seconds: number }} moment */
function playFrom({ clip, seconds }) {
  const players = /** @type {NodeListOf<HTMLMediaElement>} */ (
    document.querySelectorAll(".transcript :is(video, audio)")
  );
  const video = [...players].findLast((player) => player.src.includes(clip));
  if (!video) return;
  video.currentTime = seconds;
  video.scrollIntoView({ block: "nearest" });
  video.play().catch(() => {}); // a pause that comes first is no failure
}

/**
 * A button's `name` is its action, and its `value` the data as JSON.
 * @param {HTMLButtonElement} button
 * @param {number} clicks
 */
function press(button, clicks) {
  const data = JSON.parse(button.value);
  if (button.name === "seek") return playFrom(data);
  if (button.name === "open-source") return showSource(data.source ? "open" : "cited", data, button);
  if (button.name === "region") return mull.tell("region-of", data);
  if (button.name === "open-pages" || button.name === "open-transcript") return mull.tell(button.name, data);
  if (button.name === "show-block") return showPreview(data.kind, codeBeside(button) ?? "");
  if (button.name === "retry-with") return mull.tell("pick-model", { ...data, beside: button });
  // A second click would start a reply over; arrows may be clicked as fast as one likes.
  if (clicks > 1 && button.name !== "branch") return;
  const question = button.closest(".question")?.querySelector(".typed")?.textContent ?? "";
  mull.tell("action", { ...data, action: button.name, question, answer: answerBeside(button) });
}

/**
 * Returns the reply as the model wrote it.
 * @param {Element} button
 */
function answerBeside(button) {
  return button.parentElement?.querySelector(".source")?.textContent ?? "";
}

/** @param {Element} button */
function codeBeside(button) {
  return button.closest(".code-block")?.querySelector("code")?.textContent?.replace(/\n$/, "");
}

/** @param {Element} button */
function tableBeside(button) {
  return /** @type {HTMLTableElement} */ (button.parentElement?.previousElementSibling);
}

/** @param {Element} reference */
function showFootnote(reference) {
  const labels = around("messageText", reference)?.querySelectorAll(".footnote > sup") ?? [];
  [...labels].find((label) => label.textContent === reference.textContent)?.scrollIntoView({ block: "center" });
}

mull.listen("click", ({ target, detail }) => {
  if (!(target instanceof Element) || !target.closest(".transcript")) return;
  const button = target.closest("button");
  if (button?.name) press(button, detail);
  else if (target.matches(".copy-reply, .copy-code")) copy(target, codeBeside(target) ?? answerBeside(target));
  else if (target.matches(".copy-table")) copy(target, asCsv(tableBeside(target)), asHtml(tableBeside(target)));
  else if (target.matches(".save-table"))
    save("table.csv", `\ufeff${asCsv(tableBeside(target))}`); // so Excel reads UTF-8
  else if (target.matches(".footnote-ref")) showFootnote(target);
});

let replying = false;

/** @param {Element} live */
function announceTheEnd(live) {
  const ended = live.querySelector(".reply-end");
  const announcer = document.querySelector("#announcer");
  if (ended && replying && announcer) {
    const said = [...ended.querySelectorAll(".source, .note, .failure")].map((part) => part.textContent);
    announcer.textContent = said.join(" ");
  }
  replying = !ended && Boolean(find("row", live));
}

/** @param {Element} transcript */
function keepAccessible(transcript) {
  function tidy() {
    nameMessages(transcript);
    if (transcript.id === "live") announceTheEnd(transcript);
  }
  new MutationObserver(tidy).observe(transcript, { childList: true, subtree: true, attributeFilter: ["aria-label"] });
  tidy();
}

function startOnceDrawn() {
  const scroller = document.getElementById("scroller");
  const transcripts = [...document.querySelectorAll("#history, #live")];
  if (!scroller || transcripts.length < 2) return;
  drawing.disconnect();
  transcripts.forEach(keepAccessible);
  followReplies(scroller, transcripts);
}

const drawing = new MutationObserver(startOnceDrawn);
drawing.observe(document.documentElement, { childList: true, subtree: true });
startOnceDrawn();
