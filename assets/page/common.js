// What the page's scripts share. Text only ever enters the page as text.
window.mull = {
  make(tag, properties = {}, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children.filter((child) => child || child === 0));
    return made;
  },

  listen: (name, handler) => document.addEventListener(name, handler, true),

  // Messages between components.
  told: new Map(),
  tell(name, detail) {
    mull.told.set(name, detail);
    dispatchEvent(new CustomEvent(`mull-${name}`, { detail }));
  },
  follow(name, handler) {
    mull.hear(name, handler);
    if (mull.told.has(name)) handler(mull.told.get(name));
  },
  hear: (name, handler) => addEventListener(`mull-${name}`, ({ detail }) => handler(detail)),

  // One of the page's own routes. A refusal is thrown, with a message that is fit to show.
  async call(path, body) {
    const json = { headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
    const sent = body && { method: "POST", ...(body instanceof Blob ? { body } : json) };
    const response = await fetch(`page/${path}`, sent);
    const reply = await response.json().catch(() => null);
    if (!response.ok) throw new Error(reply?.problem ?? `Mull failed (HTTP ${response.status}): its log has the details.`);
    return reply;
  },

  plainFetch: fetch.bind(window),

  showTab(name) {
    document.querySelector("#page").dataset.tab = name;
    for (const tab of document.querySelectorAll("#header [role=tab]")) tab.ariaSelected = tab.dataset.tab === name;
    mull.tell("tab", name);
  },

  count: (number) => number.toLocaleString("en"),
  bytes: (size) => (size >= 1e9 ? `${(size / 1e9).toFixed(1)} GB` : `${Math.round(size / 1e6)} MB`),
};

// Gradio does not wait for the modules, so an early request waits for the one that replaces this.
window.fetch = (...request) => import("./modules/connection.js").then(() => fetch(...request));
