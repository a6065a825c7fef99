// The MCP servers in Settings: their state, what their tools cost, and which of them this chat uses.

import { around } from "./gradio.js";

/**
 * @typedef {object} Tool
 * @property {string} switch
 * @property {string} name
 * @property {string} description
 * @property {number | null} tokens
 * @property {string} always Its key, if the user always allows it.
 * @property {boolean} by_flag
 */

/**
 * @typedef {object} Server
 * @property {string} name
 * @property {"idle" | "starting" | "ready" | "failed"} state
 * @property {Tool[]} tools
 * @property {string} [problem]
 * @property {string} [last_words]
 * @property {string[]} [ignored]
 */

const { make } = mull;
const STATES = { idle: "Starts at first need", starting: "Starting…", ready: "Running", failed: "Failed" };

/** @type {HTMLElement | undefined} */
let panel;
/** @type {Server[]} */
let servers = [];
/** @type {Set<string>} */
let off = new Set();
let savedText = "";

/** @param {string} selector */
const part = (selector) => /** @type {HTMLElement} */ (panel?.querySelector(selector));
const editor = () => /** @type {HTMLTextAreaElement} */ (part("textarea"));

/**
 * @param {string} route
 * @param {object} body
 */
async function change(route, body) {
  try {
    await mull.call(`tools/${route}`, body);
    await refresh();
  } catch (error) {
    part("section > .problem").textContent = /** @type {Error} */ (error).message;
  }
}

/**
 * @param {string} key
 * @param {string} label
 * @param {string} title
 */
function switchFor(key, label, title = "") {
  const box = make("input", { type: "checkbox", id: `tool-${key}`, checked: !off.has(key) });
  box.onchange = () => {
    if (box.checked) off.delete(key);
    else off.add(key);
    mull.tell("tool-switched", { key, off: [...off] });
    show();
  };
  return make("label", { title }, box, label);
}

/**
 * @param {string} textContent
 * @param {() => unknown} onclick
 */
const link = (textContent, onclick) => make("button", { className: "link", textContent, onclick });

/** @param {Tool} tool */
function toolItem(tool) {
  const cost = make("small", { textContent: tool.tokens === null ? "" : `${tool.tokens} tokens` });
  const item = make(
    "li",
    {},
    make("div", { className: "row" }, switchFor(tool.switch, tool.name, tool.description), cost),
  );
  const askAgain = link("Ask again", () => change("ask-again", { name: tool.always }));
  if (tool.by_flag) item.append(make("small", {}, "Allowed by --allow-tool"));
  else if (tool.always) item.append(make("small", {}, "Always allowed. ", askAgain));
  return item;
}

/** @param {Server} server */
function serverItem(server) {
  const used = server.tools.filter((tool) => !off.has(server.name) && !off.has(tool.switch));
  const tokens = used.reduce((sum, tool) => sum + (tool.tokens ?? 0), 0);
  const state = make("small", { textContent: STATES[server.state] + (tokens ? ` · ${tokens} tokens` : "") });
  const start = link(server.state === "idle" ? "Start" : "Restart", () => change("start", { name: server.name }));
  const item = make("li", {}, make("div", { className: "row" }, switchFor(server.name, server.name), state, start));
  const problem = [server.problem, server.last_words].filter(Boolean).join("\n");
  item.append(make("p", { className: "problem", textContent: problem }));
  if (server.ignored?.length) item.append(make("small", {}, `No effect in Mull: ${server.ignored.join(", ")}`));
  if (!off.has(server.name)) item.append(make("ul", {}, ...server.tools.map(toolItem)));
  return item;
}

function show() {
  if (!panel) return;
  const focused = part(".servers").contains(document.activeElement) && document.activeElement?.id;
  part(".servers").replaceChildren(...servers.map(serverItem));
  if (focused) document.getElementById(focused)?.focus();
}

async function refresh() {
  const listing = panel && (await mull.call("tools/servers").catch(() => null));
  if (!listing) return;
  const mayEdit = listing.text !== undefined;
  servers = listing.servers;
  if (editor().value === savedText) editor().value = listing.text ?? ""; // an edit under way is left alone
  savedText = listing.text ?? "";
  part("section").hidden = !mayEdit && !servers.length;
  part("details").hidden = !mayEdit;
  part("section > .problem").textContent = listing.problem ?? "";
  show();
}

mull.follow("tools-drawn", (/** @type {HTMLElement} */ drawn) => {
  panel = drawn;
  part(".save").onclick = () => change("servers", { text: editor().value });
  refresh();
});
mull.hear("tools-changed", refresh);
mull.listen("click", ({ target }) => {
  // Approval may have been given since the list was fetched.
  if (servers.length && around("toggleSettings", target)) refresh();
});
mull.hear("model-changed", () => servers.length && refresh());
mull.follow("tools-off", (/** @type {string[]} */ switches) => {
  off = new Set(switches);
  show();
});
