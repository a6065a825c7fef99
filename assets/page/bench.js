// The Bench tab: its views, and the list of runs.
const panes = {
  inspect: new Pane("inspect", { hint: "See exactly what the model is given, where the time goes, and how sure it is of each token.", invitation: "Drop a picture, a clip or a document" }),
  compare: new Pane("compare", { hint: "Ask one question in up to four ways, side by side.", invitation: "Drop a picture, a clip or a document", most: 4, variants: [{ ...USUAL }, { ...USUAL, think: "Off" }] }),
  batch: new BatchPane("batch", { hint: "Ask one question about many files, or fill a table from them. Run again does only what is new or has changed.", invitation: "Drop files or a folder" }),
  suite: new SuitePane("suite", { hint: "Hold the model to cases with known answers.", invitation: "Drop a CSV, Excel or JSON Lines file of cases (file, question, expected) with its media", most: 4 }),
};
const runsProblem = make("p", { className: "problem", role: "status" });
const runs = make("div", { className: "pane runs", role: "tabpanel" });
let current;
let outage; // why the server could not be reached

async function listRuns() {
  const fail = (error) => runs.prepend(Object.assign(runsProblem, { textContent: error.message }));
  const row = ({ run, kind, name, question, models, started, state }) =>
    make("li", {},
      make("button", { className: "open", onclick: () => (showKind(kind), panes[kind].attempt(() => panes[kind].open(run))) },
        make("b", { textContent: name }),
        !question.startsWith(name) && make("span", { className: "asked", textContent: question }),
        make("span", { textContent: [element.querySelector(`[data-kind=${kind}]`).textContent, models, when(started), state].filter(Boolean).join(" · ") }),
      ),
      make("button", { className: "link", textContent: "Delete", ariaLabel: `Delete ${name}`, onclick: () => remove(run, kind, name) }),
    );
  async function remove(run, kind, name) {
    if (!confirm(`Delete the run ${name}, with its results?`)) return;
    await call(`bench/runs/${run}/delete`, {}).then(() => (panes[kind].run === run && (kind === "suite" ? panes.suite.follow() : panes[kind].clear()), listRuns()), fail);
  }
  const found = await call("bench/runs").catch(fail);
  if (found) runs.replaceChildren(make("p", { className: "hint", textContent: found.length ? "Open a run to read, export, resume or repeat it." : "Runs will be kept here." }), make("ul", {}, ...found.map(row)));
}

function showKind(kind) {
  current = kind;
  for (const tab of element.querySelectorAll("[data-kind]")) tab.ariaSelected = tab.dataset.kind === kind;
  element.querySelector(".panes").replaceChildren(panes[kind]?.root ?? runs);
  mull.tell("place", { view: kind, run: panes[kind]?.run });
  catchUp();
}

function catchUp() {
  if (current === "runs") listRuns();
  else panes[current]?.arrive();
}

// The first visit takes up the run that the address names, one that is under way, or a batch that was cut off.
async function rejoin({ view, run }) {
  const all = await call("bench/runs");
  const latest = all.find((other) => other.run === run) ?? all[0];
  if (!latest || !(latest.run === run || (!view && (latest.running || (latest.kind === "batch" && latest.state))))) return;
  showKind(latest.kind);
  await panes[latest.kind].attempt(() => panes[latest.kind].open(latest.run));
}

let compared = JSON.stringify(panes.compare.variants); // until the user changes them, they suit the model in use

async function fetchMeans() {
  const { models, own_machine, ...means } = await call("bench/means").catch(() => ({ models: [] }));
  const suited = JSON.stringify([USUAL, { ...USUAL, ...means.compared }]);
  if (means.compared && suited !== compared && JSON.stringify(panes.compare.variants) === compared && !panes.compare.run) {
    panes.compare.variants = JSON.parse((compared = suited));
    panes.compare.show();
  }
  element.querySelector(".view").classList.toggle("own-machine", Boolean(own_machine));
  element.querySelector("#bench-models").replaceChildren(...models.map((value) => make("option", { value })));
}

mull.follow("tab", async (tab) => {
  if (tab !== "bench") return;
  const first = !current;
  const place = mull.told.get("place-at-start") ?? {};
  showKind(current ?? (Object.hasOwn(panes, place.view) || place.view === "runs" ? place.view : "inspect"));
  if (first) await rejoin(place).catch(() => {}); // each view says so itself, if the server is gone
  await fetchMeans();
});
addEventListener("focus", () => element.offsetParent && panes[current]?.arrive()); // another window may have edited a suite
mull.hear("model-changed", () => current && fetchMeans());
mull.hear("model-changed", () => element.offsetParent && panes[current]?.arrive());
mull.hear("run-changed", () => Object.values(panes).forEach((pane) => pane.runChanged()));
mull.hear("connection", (problem) => {
  if (problem) return void (outage = problem);
  for (const pane of Object.values(panes)) pane.recover(outage);
  catchUp();
});
mull.hear("show-suite", (tray) => (showKind("suite"), panes.suite.attempt(() => panes.suite.choose(tray))));
mull.hear("drop", (files) => {
  if (!panes[current]) showKind("inspect");
  panes[current].take(files);
});
element.querySelector(".kinds").addEventListener("click", ({ target }) => target.dataset.kind && showKind(target.dataset.kind));
