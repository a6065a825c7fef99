// Show new HTML by changing only what differs, so that pictures, scrolling and a pane that the user has opened or
// closed all stay.

import { Idiomorph } from "../vendor/idiomorph.js";

/** @type {WeakSet<Element>} */
const toggledByUser = new WeakSet();

mull.listen("click", ({ target }) => {
  if (target instanceof Element && target.matches("summary") && target.parentElement) {
    toggledByUser.add(target.parentElement);
  }
});

/**
 * @param {string} attribute
 * @param {Element} element
 */
function beforeAttributeUpdated(attribute, element) {
  return attribute !== "open" || !toggledByUser.has(element);
}

mull.morph = (element, html) => {
  Idiomorph.morph(element, html, { morphStyle: "innerHTML", callbacks: { beforeAttributeUpdated } });
};
