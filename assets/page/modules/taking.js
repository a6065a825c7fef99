// Taking a text out of the page: to the clipboard, or to a file.

const COPIED_MILLISECONDS = 1500;
const DOWNLOAD_MILLISECONDS = 60_000;

/** @type {WeakMap<Element, string | null>} What each button said before it was first pressed. */
const labels = new WeakMap();

/**
 * The button says for a moment how it went.
 * @param {Element} button
 * @param {string} text
 * @param {string} [html] For programs that take it in place of the text, such as spreadsheets.
 */
export async function copy(button, text, html) {
  if (!labels.has(button)) labels.set(button, button.textContent);
  if (html) await navigator.clipboard?.write([new ClipboardItem({ "text/plain": text, "text/html": html })]);
  else await navigator.clipboard?.writeText(text);
  button.textContent = navigator.clipboard ? "Copied" : "Copying needs HTTPS";
  setTimeout(() => {
    button.textContent = labels.get(button) ?? "";
  }, COPIED_MILLISECONDS);
}

/**
 * @param {string} name
 * @param {string} text
 */
export function save(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  mull.make("a", { href, download: name }).click();
  setTimeout(URL.revokeObjectURL, DOWNLOAD_MILLISECONDS, href);
}
