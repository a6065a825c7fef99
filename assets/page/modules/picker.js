// The models on this machine, with what each can do: to switch to one, or to have one answer a question again.

import { find } from "./gradio.js";

/**
 * @typedef {{ source: string, name: string, place: string, size: number | null, path: string | null }} Model
 * @typedef {{ sees: boolean, thinks: boolean, calls_tools: boolean, too_large: string | null, slow: string | null }} Traits
 */

const { make } = mull;
const GAP_PIXELS = 8;
const picker = make("div", { className: "picker", popover: "auto", role: "dialog", ariaLabel: "Choose a model" });
/** Counts the openings, so that the answers for an earlier one are dropped. */
let opening = 0;

/** @param {Traits} traits */
function abilities({ sees, thinks, calls_tools }) {
  return [sees && "Sees", thinks && "Thinks", calls_tools && "Calls tools"].filter(Boolean).join(" · ") || "Text only";
}

/**
 * Returns a model's row, and what fills in the part that takes a look at its files.
 * @param {Model} model
 * @param {boolean} isInUse
 * @param {() => unknown} choose
 */
function rowFor(model, isInUse, choose) {
  const size = make("span", { textContent: model.size === null ? "" : mull.bytes(model.size) });
  const can = make("span", { textContent: model.path ? "…" : model.place });
  const fit = make("span", { textContent: isInUse ? "In use" : "" });
  const row = make("button", { title: model.place, onclick: choose }, make("b", {}, model.name), size, can, fit);
  if (isInUse) row.ariaCurrent = "true";

  async function fill() {
    try {
      /** @type {Traits} */
      const traits = await mull.call("models/traits", model);
      can.textContent = abilities(traits);
      if (isInUse) return;
      fit.textContent = traits.too_large ? "Too large" : traits.slow ? "Fits, but slow" : "Fits";
      fit.title = traits.slow ?? "";
      Object.assign(fit, traits.too_large && { className: "too-large", title: traits.too_large });
    } catch (error) {
      Object.assign(can, { className: "too-large", textContent: /** @type {Error} */ (error).message });
    }
  }
  return { row, fill: model.path ? fill : async () => {} };
}

/** @param {string} problem */
const complain = (problem) => picker.prepend(make("p", { className: "problem", role: "alert", textContent: problem }));

/**
 * @param {Model} model
 * @param {boolean} isInUse
 * @param {number | undefined} turn The one to answer again, if any.
 */
async function choose(model, isInUse, turn) {
  try {
    if (turn !== undefined) mull.tell("action", { action: "retry-with", turn, model: model.source });
    else if (!isInUse) await mull.call("models/use", { text: model.source });
    picker.hidePopover();
    if (turn === undefined) mull.tell("loading");
    else find("textBox")?.focus(); // the button that opened the picker goes with its reply
  } catch (error) {
    complain(/** @type {Error} */ (error).message);
  }
}

/** @param {Element} button */
function placeBeside(button) {
  const { left, top, bottom } = button.getBoundingClientRect();
  const opensDown = bottom < innerHeight / 2;
  picker.style.top = opensDown ? `${bottom + GAP_PIXELS}px` : "auto";
  picker.style.bottom = opensDown ? "auto" : `${innerHeight - top + GAP_PIXELS}px`;
  picker.style.maxHeight = `${(opensDown ? innerHeight - bottom : top) - 2 * GAP_PIXELS}px`;
  picker.style.left = `${Math.max(Math.min(left, innerWidth - picker.offsetWidth - GAP_PIXELS), GAP_PIXELS)}px`;
}

function showAll() {
  picker.hidePopover();
  mull.showTab("models");
}

/** @param {{ beside: Element, turn?: number }} wish */
async function open({ beside, turn }) {
  const thisOpening = ++opening;
  const hint = make("p", {
    className: "hint",
    textContent: turn === undefined ? "On this machine" : "Ask again, and go on with that model",
  });
  const more = make("button", { className: "more", textContent: "Get more models", onclick: showAll });
  picker.replaceChildren(hint, more);
  if (!picker.isConnected) document.querySelector("#page")?.append(picker);
  picker.showPopover();
  placeBeside(beside);
  /** @type {{ found: Model[], running: string | null } | void} */
  const choices = await mull.call("models/choices").catch((error) => complain(error.message));
  if (!choices || thisOpening !== opening) return;
  const rows = choices.found.map((model) => {
    const isInUse = model.source === choices.running;
    return rowFor(model, isInUse, () => choose(model, isInUse, turn));
  });
  more.before(...rows.map(({ row }) => row));
  (rows.find(({ row }) => row.ariaCurrent)?.row ?? more).focus();
  for (const { fill } of rows) {
    if (thisOpening === opening && picker.matches(":popover-open")) await fill();
  }
}

picker.addEventListener("keydown", (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step) return;
  event.preventDefault();
  const buttons = [...picker.querySelectorAll("button")];
  const at = buttons.indexOf(/** @type {HTMLButtonElement} */ (document.activeElement));
  buttons.at((at + step) % buttons.length)?.focus();
});
mull.hear("pick-model", open);
