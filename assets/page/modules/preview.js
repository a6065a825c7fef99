// Shows a reply's HTML, SVG or Mermaid block in a frame that can reach neither the network nor Mull.
//
// No script runs there. A content policy stops a script's requests, but no policy stops its WebRTC.

import { save } from "./taking.js";

const { make } = mull;
const POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; font-src data:; media-src data:";
// A browser acts on these past a content policy: it looks up a host, connects ahead of a click, or leaves the page.
const REACHING = ["link", "meta", "base", "frame", "iframe", "fencedframe", "object", "embed", "area"];
const REACHING_TAGS = new RegExp(`<(?=(?:${REACHING.join("|")})[\\s/>])`, "gi");
const LINKS = /<a(?=[\s/])/gi;
const CENTRED =
  "<style>body { display: grid; place-items: center; height: 100vh; margin: 0; padding: 1rem; box-sizing: border-box }" +
  " body > svg { max-width: 100%; max-height: calc(100vh - 2rem) }</style>";
const NO_SCRIPTS = "Its scripts do not run here. Save it, and open the file if you trust it.";
const NOTHING_FETCHED = "What it names on the web is not fetched.";

/**
 * Removes those elements. Markup can be written to parse differently the second time, so any such tag that is still
 * in the text becomes an empty one. Of two attributes of one name the first counts, so each link leads nowhere.
 * @param {string} html
 */
function sealed(html) {
  const page = new DOMParser().parseFromString(`<!doctype html>${html}`, "text/html").documentElement;
  for (const element of page.querySelectorAll(REACHING.join())) element.remove();
  const inert = page.outerHTML.replace(REACHING_TAGS, "<wbr ").replace(LINKS, '<a href="about:srcdoc#"');
  return `<!doctype html><meta http-equiv="Content-Security-Policy" content="${POLICY}">${inert}`;
}

/**
 * Mermaid needs scripts, and a page to measure its text in. It gets one that can load nothing but Mermaid itself.
 * @param {string} code
 * @returns {Promise<string>} The diagram as SVG.
 */
async function drawn(code) {
  const library = new URL(
    document.querySelector("meta[name=mermaid]")?.getAttribute("content") ?? "",
    document.baseURI,
  );
  const itsFolder = new URL(".", library);
  const starter = new URL("diagram.js", import.meta.url);
  const policy = `default-src 'none'; style-src 'unsafe-inline' ${itsFolder}; script-src ${itsFolder} ${starter}`;
  const board = make("iframe", { className: "drawing-board", inert: true });
  board.srcdoc = `<meta http-equiv="Content-Security-Policy" content="${policy}"><script type="module" src="${starter}"></script>`;
  await new Promise((loaded) => {
    board.onload = loaded;
    document.body.append(board);
  });
  try {
    return await Reflect.get(board.contentWindow ?? {}, "draw")(library.href, code);
  } finally {
    board.remove();
  }
}

/**
 * @param {"html" | "svg" | "mermaid"} kind
 * @param {string} code
 */
export async function showPreview(kind, code) {
  const hint = make("p", { className: "hint", textContent: "Drawing…" });
  const saving = make("button", { className: "plain", textContent: "Save", disabled: true });
  const close = make("button", { className: "plain", textContent: "Close", autofocus: true });
  const header = make("header", {}, make("h2", { textContent: "Preview" }), saving, close);
  const dialog = make("dialog", { className: "previewing", ariaLabel: "Preview" }, header, hint);
  close.onclick = () => dialog.close();
  dialog.onclose = () => dialog.remove();
  document.querySelector("#page")?.append(dialog);
  dialog.showModal();
  try {
    const markup = kind === "mermaid" ? await drawn(code) : code;
    const frame = make("iframe", { title: "The preview" });
    frame.setAttribute("sandbox", "");
    frame.srcdoc = sealed(kind === "html" ? markup : CENTRED + markup);
    hint.before(frame);
    const remarks = [
      /<script|\son\w+=/i.test(code) && NO_SCRIPTS,
      /\/\/(?!www\.w3\.org)\w/.test(code) && NOTHING_FETCHED,
    ];
    hint.textContent = remarks.filter(Boolean).join(" ");
    saving.disabled = false;
    saving.onclick = () => save(kind === "html" ? "page.html" : "drawing.svg", markup);
  } catch (error) {
    hint.className = "problem";
    hint.textContent = `This diagram cannot be drawn: ask the model to mend it.\n${/** @type {Error} */ (error).message}`;
  }
}
