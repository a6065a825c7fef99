// The view follows the reply while the user is at the bottom, and returns there with each new question. A chat that
// was found by a search opens at the match.

import { around, findAll } from "./gradio.js";

/** @typedef {{ turn: number, search: string }} Match */

const NEAR_BOTTOM_PIXELS = 40;

/**
 * @param {HTMLElement} scroller
 * @param {number} turn
 */
function rowOf(scroller, turn) {
  const edits = /** @type {NodeListOf<HTMLButtonElement>} */ (scroller.querySelectorAll("button[name=edit]"));
  const edit = [...edits].find((button) => JSON.parse(button.value).turn === turn);
  return around("row", edit ?? null);
}

/**
 * Returns where the words of a search stand, from a row on.
 * @param {HTMLElement} scroller
 * @param {Element} row
 * @param {string} search
 */
function rangesOf(scroller, row, search) {
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  const ranges = [];
  const texts = document.createTreeWalker(scroller, NodeFilter.SHOW_TEXT);
  texts.currentNode = row;
  while (texts.nextNode()) {
    const text = /** @type {Text} */ (texts.currentNode);
    if (text.parentElement?.closest(".actions")) continue;
    for (const word of words) {
      const at = text.data.toLowerCase().indexOf(word);
      if (at < 0 || at + word.length > text.length) continue;
      const range = new Range();
      range.setStart(text, at);
      range.setEnd(text, at + word.length);
      ranges.push(range);
    }
  }
  return ranges;
}

/**
 * @param {HTMLElement} scroller
 * @param {Element[]} transcripts
 */
export function followReplies(scroller, transcripts) {
  let following = true;
  let lastTop = 0;
  let lastQuestions = 0;
  /** @type {Match | undefined} */
  let match;

  function showMatch() {
    const row = match && rowOf(scroller, match.turn);
    if (!match || !row) return;
    const ranges = rangesOf(scroller, row, match.search);
    CSS.highlights?.set("match", new Highlight(...ranges));
    (ranges[0]?.startContainer.parentElement ?? row).scrollIntoView({ block: "center" });
    following = false;
  }

  function forgetMatch() {
    match = undefined;
  }

  scroller.addEventListener("scroll", () => {
    const moved = scroller.scrollTop - lastTop;
    const below = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
    if (moved && below < (moved > 0 ? NEAR_BOTTOM_PIXELS : 1)) following = true;
    else if (moved < 0 && below >= NEAR_BOTTOM_PIXELS) following = false;
    lastTop = scroller.scrollTop;
  });
  // A browser reports the wheel's scrolling late, and by then following the reply would have undone it.
  scroller.addEventListener("wheel", ({ deltaY }) => {
    if (deltaY < 0 && scroller.scrollTop > 0) following = false;
  });
  scroller.addEventListener("click", ({ target }) => {
    const seeks = target instanceof Element && target.closest(".seek");
    if (seeks || around("thinkingPane", target)) following = false;
  });
  mull.hear("reveal", (/** @type {Match} */ found) => {
    match = found;
    showMatch();
  });
  mull.listen("wheel", forgetMatch);
  mull.listen("pointerdown", forgetMatch);
  mull.listen("keydown", forgetMatch);

  const resized = new ResizeObserver(() => {
    const questions = findAll("questionRow", scroller).length;
    if (questions !== lastQuestions) following = true;
    lastQuestions = questions;
    showMatch();
    if (!following) return;
    scroller.scrollTop = questions ? scroller.scrollHeight : 0;
    lastTop = scroller.scrollTop;
  });
  for (const box of [scroller, ...transcripts]) resized.observe(box);
}
