// The Models tab. While it is shown, it asks how things stand whenever the server says that they have changed.
const { make, call, bytes } = mull;
const FITS = { GPU: "Fits the GPU", CPU: "Fits in memory", no: "Too large" };
let shelf;
let activity;
let offers = [];
let drawn;
let refreshing = Promise.resolve();

const button = (text, name, action, subject, more) =>
  make("button", { className: "plain", textContent: text, ariaLabel: `${text} ${name}`, onclick: () => act(action, subject), ...more });
const words = (title, ...lines) => make("div", {}, make("b", { textContent: title }), ...lines.map((line) => make("span", {}, line)));
const use = (source, name) =>
  shelf.running === source ? make("span", { className: "running", textContent: "In use" }) : button("Use", name, "use", source);

function choice(offer) {
  const name = `${offer.name} ${offer.form}`;
  const here = shelf.found.some((found) => found.source === offer.source);
  return make("div", { className: `choice fit-${offer.fit}` },
    words(offer.form, `About ${bytes(offer.download)}`, FITS[offer.fit]),
    here ? use(offer.source, name) : button("Download", name, "download", offer.source, { disabled: activity.downloads[offer.source]?.error === "", className: offer.usual ? "primary" : "plain" }),
  );
}

// A row stays while its download goes on, so that Cancel can be pressed.
function showDownloads() {
  const list = part(".downloads ul");
  for (const row of [...list.children]) if (!(row.title in activity.downloads)) row.remove();
  for (const [source, { progress, error, warning }] of Object.entries(activity.downloads)) {
    const row = [...list.children].find((own) => own.title === source) ?? list.appendChild(
      make("li", { title: source }, words(source, "", make("progress", { ariaLabel: `Downloading ${source}` })), button("Cancel", source, "cancel", source)),
    );
    row.className = error ? "failed" : "";
    row.querySelector("span").textContent = error || [progress.stage, warning].filter(Boolean).join(". ");
    row.querySelector("button").textContent = error ? "Dismiss" : "Cancel";
    Object.assign(row.querySelector("progress"), { hidden: Boolean(error), value: progress.fraction ?? 0 });
  }
  const paused = Object.entries(activity.paused).filter(([source]) => activity.downloads[source]?.error !== "");
  const pausedRows = JSON.stringify(paused);
  if (part(".paused").dataset.shown !== pausedRows) part(".paused").replaceChildren(...paused.map(([source, { stage }]) =>
    make("li", {}, words(source, `Unfinished: ${stage}`), button("Delete", source, "delete-paused", source, { className: "link" }), button("Resume", source, "download", source)),
  ));
  part(".paused").dataset.shown = pausedRows;
  part(".downloads").hidden = !list.children.length && !paused.length;
}

function showShelf() {
  const found = ({ source, name, place, size, deletable }) =>
    make("li", {},
      words(name, size === null ? place : `${bytes(size)} · ${place}`),
      deletable && source !== shelf.running && button("Delete", name, "", "", { className: "link", onclick: () => remove(source, name) }),
      use(source, name),
    );
  const folder = (path) => make("li", {}, make("span", { textContent: path }), button("Remove", path, "remove-folder", path, { className: "link" }));
  const sizes = Object.values(Object.groupBy(offers, (offer) => offer.name));
  part(".found").replaceChildren(...shelf.found.map(found));
  const { chosen, usual, in_effect } = activity.context;
  const context = part("[data-action=context] input");
  part(".context").textContent = `The most tokens in a chat and its reply. A longer chat takes more memory.${in_effect ? ` The model in use has ${mull.count(in_effect)}.` : ""}`;
  Object.assign(context, { defaultValue: chosen ?? "", placeholder: `${mull.count(usual)}, or as many as the model holds` });
  part(".folders").replaceChildren(...shelf.folders.map(folder));
  part(".offers").replaceChildren(...sizes.map((own) => make("li", {}, words(own[0].name, own[0].about), ...own.map(choice))));
}

// One at a time, so that an older answer never replaces a newer one.
const refresh = (all) => (refreshing = refreshing.then(() => fetchAndShow(all)));

async function fetchAndShow(all) {
  if (document.querySelector("#page").dataset.tab !== "models") return;
  try {
    const now = await call("models/activity");
    const state = JSON.stringify([now.running, now.loading, now.context, Object.entries(now.downloads).map(([source, { error }]) => [source, error])]);
    if (all || state !== drawn) {
      [shelf, activity, drawn] = [await call("models/shelf"), now, state];
      showShelf();
      showDownloads();
      offers = await call("models/offers");
      showShelf();
    }
    activity = now;
    showDownloads();
  } catch (error) {
    part(".problem").textContent = error.message;
  }
}

async function remove(source, name) {
  const frees = await call("models/frees", { text: source }).catch((error) => void (part(".problem").textContent = error.message));
  if (frees === undefined) part(".view").scrollTo({ top: 0, behavior: "smooth" });
  else if (confirm(`Delete ${name}? That frees ${bytes(frees)}, and it can be downloaded again.`)) await act("delete", source);
}

async function act(action, text) {
  let problem = "";
  await call(`models/${action}`, { text }).catch((error) => (problem = error.message));
  part(".problem").textContent = problem;
  if (action === "use" || action === "context") mull.tell("loading");
  await refresh(true);
  if (problem || action === "download") part(".view").scrollTo({ top: 0, behavior: "smooth" });
  return !problem;
}

element.addEventListener("submit", async (event) => {
  event.preventDefault();
  const { target, submitter } = event;
  if (await act(submitter?.value || target.dataset.action, target.querySelector("input").value) && target.dataset.action !== "use") target.reset();
});
mull.follow("tab", () => {
  part(".problem").textContent = "";
  refresh(true);
});
addEventListener("focus", () => refresh(true)); // a model may have been deleted in a terminal
mull.hear("download-model", (source) => act("download", source));
mull.hear("model-changed", () => refresh());
mull.hear("downloads-changed", () => refresh());
