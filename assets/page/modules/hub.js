// Searching the hub in the Models tab. A result opens to show how its model would run, and each form's size and fit.

/**
 * @typedef {{ repository: string, downloads: number }} Found
 * @typedef {{ source: string, name: string, download: number, fit: "GPU" | "CPU" | "no" }} Form
 * @typedef {{ runs: "kernels" | "transformers" | "no", reason: string, forms: Form[] }} Listing
 */

const { make } = mull;
const FITS = { GPU: "Fits the GPU", CPU: "Fits in memory", no: "Too large" };
const SHORT = new Intl.NumberFormat("en", { notation: "compact" });
/** Counts the searches, so that a slow answer never replaces a later one's. */
let latest = 0;

/**
 * @param {string} textContent
 * @param {string} className
 */
const remark = (textContent, className = "") => make("p", { textContent, className: `remark ${className}` });

/** @param {unknown} error */
const problem = (error) => remark(/** @type {Error} */ (error).message, "runs-no");

/** @param {Form} form */
function choice({ source, name, download, fit }) {
  const button = make("button", { className: "plain", textContent: "Download", ariaLabel: `Download ${source}` });
  button.onclick = () => mull.tell("download-model", source);
  const lines = [mull.bytes(download), FITS[fit]].map((textContent) => make("span", { textContent }));
  const words = make("div", {}, make("b", { textContent: name }), ...lines);
  return make("div", { className: `choice fit-${fit}` }, words, button);
}

/** @param {Found} found */
function result({ repository, downloads }) {
  const count = make("span", { textContent: `${SHORT.format(downloads)} downloads` });
  const inside = make("section", { ariaLive: "polite" });
  const details = make("details", {}, make("summary", {}, make("b", { textContent: repository }), count), inside);
  details.ontoggle = async () => {
    if (!details.open) return;
    inside.replaceChildren(remark("Reading its header…"));
    try {
      /** @type {Listing} */
      const { runs, reason, forms } = await mull.call("models/forms", { text: repository });
      inside.replaceChildren(remark(reason || "It runs on Mull's kernels.", `runs-${runs}`), ...forms.map(choice));
    } catch (error) {
      inside.replaceChildren(problem(error));
    }
  };
  return make("li", {}, details);
}

/** @param {HTMLFormElement} form */
async function search(form) {
  const list = /** @type {HTMLElement} */ (form.nextElementSibling);
  const own = ++latest;
  /** @param {Node[]} rows */
  const show = (rows) => own === latest && list.replaceChildren(...rows);
  list.hidden = false;
  show([make("li", {}, remark("Searching…"))]);
  try {
    /** @type {Found[]} */
    const found = await mull.call("models/search", { text: form.querySelector("input")?.value });
    show(found.length ? found.map(result) : [make("li", {}, remark("The hub has no chat model of that name."))]);
  } catch (error) {
    show([make("li", {}, problem(error))]);
  }
}

mull.listen("submit", (event) => {
  if (!(event.target instanceof HTMLFormElement && event.target.matches("#models .hub-search"))) return;
  event.preventDefault();
  event.stopPropagation();
  search(event.target);
});
