// The address names the tab, and in the bench its view and its run, so that a reload opens where the user was.

/** @typedef {{ tab?: string, view?: string, run?: string }} Place */

/** @param {Place} place Its parts without a value leave the address. */
function note(place) {
  const address = new URL(location.href);
  for (const [name, value] of Object.entries(place)) {
    if (value) address.searchParams.set(name, value);
    else address.searchParams.delete(name);
  }
  history.replaceState(null, "", address);
}

function showNamedTab() {
  const tab = new URL(location.href).searchParams.get("tab") ?? "chat";
  const shown = document.querySelector("#page")?.getAttribute("data-tab") ?? "chat";
  const isThere = ["bench", "models"].includes(tab) && document.getElementById(tab);
  if (tab !== shown) mull.showTab(isThere ? tab : "chat");
}

mull.tell("place-at-start", Object.fromEntries(new URL(location.href).searchParams));
mull.hear("place", note);
mull.hear("tab", (/** @type {string} */ tab) => {
  note(tab === "bench" ? { tab } : { tab: tab === "chat" ? undefined : tab, view: undefined, run: undefined });
});
mull.follow("chats", () => document.querySelector("#page[data-tab]") || showNamedTab());
addEventListener("popstate", showNamedTab);
