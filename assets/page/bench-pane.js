// One view of the bench: its files, its question and its settings, and the run that it follows.
const EXPORTS = {
  inspect: { "report.html": "Report" },
  compare: { "report.html": "Report" },
  batch: { "results.jsonl": "JSON Lines", "results.csv": "CSV", "captions.zip": "Captions", "coco.json": "COCO", "report.html": "Report" },
  table: { "results.xlsx": "Excel", "results.csv": "CSV", "results.jsonl": "JSON Lines", "report.html": "Report" },
  suite: { "report.html": "Report", "results.jsonl": "JSON Lines", "results.csv": "CSV" },
};

class Pane {
  constructor(kind, { hint, invitation, most = 1, variants = [{ ...USUAL }] }) {
    Object.assign(this, { kind, invitation, most, variants, files: [], page: 0, against: "", busy: Promise.resolve() });
    this.root = element.querySelector("template").content.firstElementChild.cloneNode(true);
    this.root.classList.add(kind);
    this.part(".hint").textContent = hint;
    const [files, folder] = this.root.querySelectorAll("[type=file]");
    const clicks = { pick: () => files.click(), "pick-folder": () => folder.click(), clear: () => this.attempt(() => this.clear()), "take-back": () => this.takeBack(), start: () => this.launch(() => this.start()), resume: () => this.launch(() => this.again("resume")), stop: () => this.stop() };
    for (const [name, click] of Object.entries(clicks)) this.part(`.${name}`).onclick = click;
    for (const input of [files, folder]) input.onchange = () => (this.take(picked(input)), (input.value = ""));
    // The second click of a double click would land on whichever button has taken the first one's place.
    this.root.addEventListener("click", (event) => event.detail > 1 && event.target.matches("button") && event.target.closest(".go, .shelf, .cases li") && event.stopPropagation(), true);
    this.part(".ask").oninput = this.part(".table-columns textarea").oninput = () => this.changed();
    this.part(".folder").oninput = () => (this.showFiles(), this.changed());
    for (const box of [this.part(".ask"), this.part(".table-columns textarea")]) {
      box.addEventListener("keydown", (event) => {
        if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
        event.preventDefault();
        if (!event.repeat) this.part(".start").click();
      });
    }
    this.show();
  }

  part(name) {
    return this.root.querySelector(name);
  }

  // One thing at a time, so that Run waits for an upload.
  attempt(action) {
    return (this.busy = this.busy.then(() => (this.say(""), action())).catch((error) => this.say(error.message)));
  }

  // Presses that come while a run is starting, or is under way, start no other.
  launch(action) {
    if (this.launching || this.running) return;
    this.launching = true;
    this.attempt(action).then(() => (this.launching = false));
  }

  // The model may have been switched meanwhile, or may have been loading.
  arrive() {
    this.changed();
    if (this.run) this.refresh();
  }

  // The server says that a run has gone on. A view that is being fetched may be from before that.
  runChanged() {
    if (this.asking) this.outdated = true;
    else if (this.running) this.refresh();
  }

  say(problem) {
    this.part(":scope > .problem").textContent = problem;
  }

  unsay(problem) {
    if (this.part(":scope > .problem").textContent === problem) this.say("");
  }

  // The server answers again, after it had failed with this problem.
  recover(problem) {
    this.unsay(problem);
    this.runChanged();
  }

  show() {
    this.showFiles();
    showVariants(this.part(".variants"), this.variants, this.most, () => this.changed());
  }

  showFiles() {
    const files = this.part(".folder").value.trim() ? [] : this.files; // a folder is read in their place
    const names = files.length > 3 ? `${count(files.length)} files` : files.join(", ");
    this.part(".dropped").textContent = names || this.invitation;
    this.part(".drop").classList.toggle("filled", Boolean(names));
    this.part(".take-back").hidden = Boolean(names) || !this.cleared;
  }

  async store(files) {
    this.tray ??= await call("bench/trays", {});
    const { paths, problems } = await upload(this.tray, await files, (text) => (this.part(".dropped").textContent = text));
    try {
      this.files = await call(`bench/trays/${this.tray}`);
    } finally {
      this.showFiles();
    }
    this.say(problems.join("\n"));
    return paths;
  }

  // A batch gathers files, while the server still has its earlier ones. Elsewhere a drop takes the place of the last.
  take(files) {
    this.attempt(async () => {
      const gathers = this.kind === "batch" && this.tray && (await call(`bench/trays/${this.tray}`).catch(() => false));
      if (!gathers) this.tray = await call("bench/trays", {});
      this.part(".folder").value = "";
      await this.store(files);
      this.changed();
    });
  }

  async clear() {
    if (this.tray) await call(`bench/trays/${this.tray}/clear`, {}).catch(() => {}); // it may be gone with its run
    Object.assign(this, { tray: undefined, files: [], cleared: undefined });
    await this.follow(undefined);
    this.showFiles();
    this.changed();
  }

  takeBack() {
    const unchanged = this.form === this.formOfRun;
    Object.assign(this, this.cleared);
    if (unchanged) this.formOfRun = this.form;
    this.showFiles();
    this.changed();
  }

  get order() {
    const [question, folder] = [this.part(".ask").value, this.part(".folder").value];
    return { kind: this.kind, tray: this.tray, folder, question, columns: this.part(".table-columns textarea").value, variants: this.variants, run: this.run };
  }

  // All that a run is made from, to tell whether the results are still those of what is shown.
  get form() {
    const variants = this.variants.map((variant) => Object.entries(variant).filter(([, value]) => value !== "").map(String).sort());
    return JSON.stringify({ ...this.order, variants, run: null, files: this.kind === "batch" && this.files.length });
  }

  showStale() {
    const edited = Boolean(this.run) && this.form !== this.formOfRun;
    const stale = edited ? "These results are from before your changes." : this.view?.stale;
    this.part(".stale").textContent = stale && !this.running ? `${stale} Press Run for new ones.` : "";
    const resumes = Boolean(this.view?.resumes) && !edited;
    this.part(".resume").hidden = !resumes;
    this.part(".start").className = `${resumes ? "plain" : "primary"} start`;
  }

  changed() {
    this.showStale();
    if (this.kind !== "inspect") return;
    clearTimeout(this.typing);
    const mine = (this.typing = setTimeout(async () => {
      const html = this.files.length || this.order.question.trim() ? await call("bench/preview", this.order).catch((error) => error) : "";
      if (mine !== this.typing) return;
      if (typeof html === "string") this.part(".ahead").innerHTML = html;
      else this.part(".ahead").replaceChildren(make("p", { className: "problem", textContent: html.message }));
    }, 300));
  }

  async start() {
    const form = this.form;
    await this.follow(await call("bench/runs", this.order), form);
  }

  // Resume or repeat. Neither takes in what has been changed in the form since.
  async again(how) {
    await this.follow(await call(`bench/runs/${this.run}/${how}`, {}), this.formOfRun);
  }

  stop() {
    call(`bench/runs/${this.run}/stop`, {}).catch((error) => this.say(error.message));
  }

  // Take up a run from the list, with all that it was given.
  async open(run) {
    const { tray, folder, question, columns, variants, files, cleared } = await call(`bench/runs/${run}/order`);
    const given = { tray: tray ?? undefined, files };
    Object.assign(this, { variants, cleared: cleared && given }, cleared ? { tray: undefined, files: [] } : given);
    [this.part(".ask").value, this.part(".folder").value, this.part(".table-columns textarea").value] = [question, folder, columns];
    this.show();
    await this.follow(run);
    this.changed();
  }

  follow(run, formOfRun = this.form) {
    Object.assign(this, { run, formOfRun, page: 0, against: "" });
    if (this.root.isConnected) mull.tell("place", { run });
    return this.refresh();
  }

  async refresh() {
    this.outdated = false;
    const mine = (this.asking = {});
    let failure;
    const view = this.run ? await call(`bench/runs/${this.run}?page=${this.page}&against=${this.against}`).catch((error) => void (failure = error.message)) : { html: "" };
    if (mine !== this.asking) return;
    this.asking = null;
    const problem = failure ?? view.problem ?? "";
    if (problem) this.say(problem);
    else this.unsay(this.problemOfRun);
    this.problemOfRun = problem;
    if (view) this.showRun(view);
    if (this.outdated) this.runChanged();
  }

  showRun(view) {
    [this.view, this.running] = [view, view.running];
    this.root.classList.toggle("has-run", Boolean(this.run));
    this.showStale();
    this.part(".start").hidden = view.running;
    this.part(".stop").hidden = !view.running;
    Object.assign(this.part("progress"), { hidden: !view.running, value: view.fraction ?? 0 });
    this.part(".stage").textContent = view.stage ?? "";
    this.part(".remarks").replaceChildren(...(view.remarks ?? []).map((text) => make("p", { className: "hint", textContent: text })), this.earlierRuns(view));
    this.part(".exports").replaceChildren(...(this.run && !view.running ? this.exports(view) : []));
    const turn = (text, by) => make("button", { className: "plain", textContent: text, disabled: !(0 <= this.page + by && this.page + by < view.pages), onclick: () => ((this.page += by), this.refresh()) });
    const pages = view.pages > 1 ? [turn("Previous", -1), `Page ${this.page + 1} of ${view.pages}`, turn("Next", 1)] : [];
    if (this.part(".pages").textContent !== pages.map((part) => part.textContent ?? part).join("")) this.part(".pages").replaceChildren(...pages);
    mull.morph(this.part(".output"), view.html); // the server has escaped it
  }

  exports(view) {
    const link = ([name, text]) => make("a", { className: "plain", textContent: text, href: `page/bench/runs/${this.run}/export/${name}?against=${this.against}`, download: "" });
    const button = (text, onclick) => make("button", { className: "plain", textContent: text, onclick });
    const captions = async () => (this.part(".stage").textContent = await call(`bench/runs/${this.run}/captions`, {}));
    return [
      ...Object.entries({ ...EXPORTS[view.table ? "table" : this.kind], "results.run.json": "Record" }).map((entry) => (view.in_place && entry[0] === "captions.zip" ? button("Write captions", () => this.attempt(captions)) : link(entry))),
      button("Repeat", () => this.launch(() => this.again("repeat"))),
    ];
  }

  earlierRuns({ earlier = [], running }) {
    if (!earlier.length || running) return "";
    const select = make("select", { onchange: () => ((this.against = select.value), this.refresh()) },
      ...earlier.map(([value, started, label]) => make("option", { value, textContent: `${when(started)} · ${label}`, selected: value === this.against })),
    );
    return make("label", { className: "hint" }, "Held against ", select);
  }
}

const when = (seconds) => new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

// The Batch view. A table is always shown in the grid, and captions on request.
class BatchPane extends Pane {
  constructor(...all) {
    super(...all);
    this.part(".propose").onclick = () => this.attempt(() => this.propose());
  }

  changed() {
    super.changed();
    this.part(".ask").placeholder = this.order.columns.trim() ? "Anything else that the model should know (optional)" : "What should the model be asked?";
  }

  async propose() {
    const button = this.part(".propose");
    const columns = this.part(".table-columns textarea");
    Object.assign(button, { disabled: true, textContent: "Reading…" });
    try {
      const proposal = await call("bench/columns", this.order);
      columns.focus();
      columns.select();
      document.execCommand("insertText", false, proposal); // so that Ctrl+Z brings back what was typed
    } finally {
      Object.assign(button, { disabled: false, textContent: "Propose columns" });
    }
  }

  showRun(view) {
    super.showRun(view);
    const inGrid = Boolean(this.run) && (view.table || Boolean(this.editsCaptions));
    this.root.classList.toggle("in-grid", inGrid);
    this.grid ??= mull.newGrid(this.part(".grid-place"));
    this.grid.show(inGrid ? this.run : null, view.running);
  }

  exports(view) {
    const toggle = () => ((this.editsCaptions = !this.editsCaptions), this.showRun(this.view));
    const captions = make("button", { className: "plain", textContent: this.editsCaptions ? "Show the answers" : "Edit captions", onclick: toggle });
    return [...(view.table ? [] : [captions]), ...super.exports(view)];
  }
}
