// The server refuses a number past a slider's range, so Gradio hears of a typed one only once it is clamped.

import { around } from "./gradio.js";

/** @param {Event} event */
function pastItsRange({ target }) {
  if (!(target instanceof HTMLInputElement) || !around("sliderBox", target)) return null;
  return target.validity.rangeOverflow || target.validity.rangeUnderflow ? target : null;
}

// It may be on its way into the range, as 1 is on its way to 128.
document.addEventListener("input", (event) => pastItsRange(event) && event.stopPropagation(), true);

document.addEventListener(
  "change",
  (event) => {
    const box = pastItsRange(event);
    if (!box) return;
    box.value = box.validity.rangeOverflow ? box.max : box.min;
    box.dispatchEvent(new Event("input", { bubbles: true }));
  },
  true,
);
