// The pane beside the chat that shows a source: a page with its passage marked, a recording at its second, a picture.

/**
 * @typedef {{ name: string, text: string, how: "text" | "heard" | "seen", page: number | null, unit: string }} Source
 * @typedef {[kind: string, left: number, top: number, right: number, bottom: number]} Box
 * @typedef {{ source: Source, label: string, runs: [text: string, mark: string][], note?: string, pages?: number,
 *   picture?: string, boxes?: Box[], media?: string, sound?: string, seconds?: number }} View
 */

const { make } = mull;
const HOW = { heard: "What Mull heard", seen: "What a model saw in it", text: "" };
const pane = make("aside", { id: "source", ariaLabel: "Source", tabIndex: -1, hidden: true });
/** Counts the openings, so that a slow answer never replaces a later one's. */
let latest = 0;
/** @type {HTMLElement | undefined} */
let opener;

function close() {
  latest++;
  pane.hidden = true;
  pane.replaceChildren(); // which ends any sound
}

function showTheMark() {
  const mark = pane.querySelector(".claim") ?? pane.querySelector(".passage");
  if (!pane.querySelector("audio, video")) mark?.scrollIntoView({ block: "center" });
}

/** @param {View} view */
function picture({ picture: src = "", boxes = [], label }) {
  const marks = boxes.map(([className, left, top, right, bottom]) => {
    const mark = make("mark", { className });
    mark.style.inset = [top, 1 - right, 1 - bottom, left].map((share) => `${100 * share}%`).join(" ");
    return mark;
  });
  return make("figure", {}, make("img", { src, alt: label, onload: showTheMark }), ...marks);
}

/**
 * For a format that the browser cannot play, Mull decodes that moment's frame and the sound from there.
 * @param {View} view
 */
function player(view) {
  const src = `${view.media}#t=${view.seconds}`;
  const own = make(view.picture ? "video" : "audio", { src, controls: true, autoplay: view.source.how === "heard" });
  own.onerror = () =>
    own.replaceWith(
      ...(view.picture ? [picture(view)] : []),
      ...(view.sound ? [make("audio", { src: view.sound, controls: true, autoplay: own.autoplay })] : []),
    );
  return own;
}

/**
 * @param {View} view
 * @param {Source} cited
 */
function arrows({ source, pages = 1 }, cited) {
  if (pages < 2) return [];
  return [-1, 1].map((step) => {
    const page = (source.page ?? 1) + step;
    const ariaLabel = `${step < 0 ? "Previous" : "Next"} ${source.unit}`;
    const onclick = () => fill("open", { source: cited, page }, cited);
    return make("button", {
      textContent: step < 0 ? "‹" : "›",
      ariaLabel,
      disabled: page < 1 || page > pages,
      onclick,
    });
  });
}

/**
 * @param {string} title
 * @param {Node[]} buttons
 * @param {Node[]} inside
 */
function draw(title, buttons, inside) {
  const closer = make("button", { textContent: "✕", ariaLabel: "Close the source" });
  closer.onclick = () => {
    close();
    opener?.focus();
  };
  const header = make("header", {}, make("h2", { textContent: title, title }), ...buttons, closer);
  pane.replaceChildren(header, make("div", { className: "inside", tabIndex: 0 }, ...inside));
  pane.focus();
}

/**
 * @param {string} route
 * @param {object} wanted
 * @param {Source} [cited] The one that was opened first, whose passage is marked again on its own page.
 */
async function fill(route, wanted, cited) {
  const own = ++latest;
  try {
    /** @type {View} */
    const view = await mull.call(`sources/${route}`, wanted);
    if (own !== latest) return;
    const { source, runs, boxes, note } = view;
    const text = runs.map(([textContent, className]) => make(className ? "mark" : "span", { textContent, className }));
    const hasText = runs.length > 0 && !boxes;
    draw(view.label, arrows(view, cited ?? source), [
      ...(note ? [make("p", { className: "problem", textContent: note })] : []),
      ...(view.media ? [player(view)] : view.picture ? [picture(view)] : []),
      ...(hasText && HOW[source.how] ? [make("h3", { textContent: HOW[source.how] })] : []),
      ...(hasText ? [make("p", { className: "words", dir: "auto" }, ...text)] : []),
    ]);
    if (!view.picture) showTheMark();
  } catch (error) {
    const problem = make("p", { className: "problem", textContent: /** @type {Error} */ (error).message });
    if (own === latest) draw("Source", [], [problem]);
  }
}

/**
 * @param {"cited" | "open"} route
 * @param {object} wanted
 * @param {HTMLElement} button
 */
export function showSource(route, wanted, button) {
  opener = button;
  document.querySelector("#page")?.append(pane);
  pane.hidden = false;
  draw("Source", [], [make("p", { className: "hint", textContent: "Opening…" })]);
  fill(route, wanted);
}

pane.addEventListener("keydown", ({ key }) => {
  if (key !== "Escape") return;
  close();
  opener?.focus();
});
mull.hear("tab", close);
let openings = 0;
mull.hear("chats", (chats) => {
  if (chats.openings !== openings) close();
  openings = chats.openings;
});
