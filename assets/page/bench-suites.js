// The Suites view: a pane whose files come with cases, which can be edited. Each edit is saved as it is made.
const CHECKS = { "": "Guess", exact: "Exact", contains: "Contains", pattern: "Pattern", number: "Number", json: "JSON fields", box: "Box overlap" };
const CASES_SHOWN = 100;
const SAVE_AFTER = 600; // milliseconds without typing

class SuitePane extends Pane {
  cases = [];
  leaving = addEventListener("beforeunload", (event) => this.unsaved && event.preventDefault());

  async list() {
    const suites = await call("bench/suites");
    if (!suites.some(({ tray }) => tray === this.tray)) this.tray = undefined;
    const button = (text, action, className = "plain") => make("button", { className, textContent: text, onclick: () => this.attempt(action) });
    const select = make("select", { ariaLabel: "Suite", onchange: () => this.attempt(() => this.choose(select.value || undefined)) },
      make("option", { value: "", textContent: suites.length ? "Choose a suite" : "No suites yet" }),
      ...suites.map(({ tray, name }) => make("option", { value: tray, textContent: name, selected: tray === this.tray })),
    );
    const remove = async () => {
      if (!confirm(`Delete ${this.name}, with its files and runs?`)) return;
      await call(`bench/suites/${this.tray}/delete`, {});
      this.unsaved = false;
      await this.choose(undefined);
    };
    this.part(".shelf").replaceChildren(
      select,
      button("New suite", async () => this.choose(await call("bench/suites", {}))),
      button("Add the example", async () => this.choose(await call("bench/suites", { example: true }))),
      ...(this.tray ? [make("a", { className: "plain", textContent: "Export", href: `page/bench/suites/${this.tray}/export`, download: "" }), button("Delete", remove)] : []),
    );
    this.root.classList.toggle("empty", !this.tray);
  }

  // Edits are saved before another suite takes their place. Those that cannot be are given up only if the user agrees.
  async leave() {
    try {
      if (this.unsaved) await this.save();
    } catch (error) {
      if (confirm(`${error.message}\n\nGive up your edits to ${this.name}?`)) return void (this.unsaved = false);
      this.part(".shelf select").value = this.tray;
      throw error;
    }
  }

  async choose(tray) {
    await this.leave();
    this.tray = tray;
    await this.load().catch((error) => {
      this.part(".shelf select").value = (this.tray = this.loaded) ?? "";
      throw error;
    });
    await this.follow(undefined);
  }

  async load() {
    await this.list();
    const suite = this.tray ? await call(`bench/suites/${this.tray}`) : { cases: [], files: [], revision: null };
    if (this.loaded === this.tray && (this.unsaved || suite.revision === this.revision)) return; // the fields stay as they are
    Object.assign(this, suite, { loaded: this.tray, unsaved: false, shown: CASES_SHOWN });
    this.showCases();
  }

  async open(run) {
    await this.leave();
    this.loaded = null;
    await super.open(run);
    await this.load();
  }

  // Another window, or the Chat tab, may have added a case.
  arrive() {
    this.busy = this.busy.then(() => this.unsaved || this.load()).catch((error) => this.say(error.message));
    super.arrive();
  }

  recover(problem) {
    super.recover(problem);
    if (this.unsaved) this.edited();
  }

  showFiles() {
    this.part(".dropped").textContent = this.tray ? "Drop pictures or clips to add cases, or another suite's file with its media" : this.invitation;
  }

  take(promised) {
    this.attempt(async () => {
      const files = await promised;
      if (!this.tray || files.some(([path]) => /\.(csv|tsv|jsonl|ndjson|xlsx)$/i.test(path)) || (files.length === 1 && /\.json$/i.test(files[0][0]))) {
        await this.leave();
        const before = this.tray;
        this.tray = undefined;
        try {
          await this.store(files);
          await call(`bench/suites/${this.tray}/import`, {});
        } catch (error) {
          this.tray = before;
          this.showFiles();
          throw error;
        }
        return this.choose(this.tray);
      }
      const paths = await this.store(files);
      await this.save();
      const added = this.unused.filter((path) => paths.has(path));
      this.cases.push(...added.map((file) => ({ file, question: this.cases.at(-1)?.question ?? "" })));
      this.showCases(added.length > 0 || undefined);
      if (added.length) await this.save();
    });
  }

  edited() {
    this.unsaved = true;
    clearTimeout(this.saving);
    this.saving = setTimeout(() => this.unsaved && this.attempt(() => this.unsaved && this.save()), SAVE_AFTER);
  }

  async save() {
    const sent = JSON.stringify([this.name, this.cases]);
    const cases = this.cases.map((draft) => ({ ...draft, check: draft.check || null }));
    Object.assign(this, await call(`bench/suites/${this.tray}`, { name: this.name, cases, revision: this.revision }));
    this.unsaved = sent !== JSON.stringify([this.name, this.cases]); // typing may have gone on
    this.part(".cases .problem").textContent = this.problem;
    this.part(".shelf option:checked").textContent = this.name.trim() || "Untitled";
    if (this.run) await this.refresh();
  }

  async start() {
    if (this.unsaved) await this.save();
    await super.start();
    this.part(".cases details").open = false;
  }

  showCases(open = this.part(".cases details")?.open || this.cases.length <= 8) {
    this.showFiles();
    if (!this.tray) return this.part(".cases").replaceChildren();
    const save = () => this.attempt(() => this.unsaved && this.save());
    const field = (tag, own, name, label, ...children) => {
      const made = make(tag, { ariaLabel: label, onchange: save, ...(tag === "textarea" && { rows: 1 }), ...(tag !== "select" && { placeholder: label.split(" ")[0] }) }, ...children);
      return Object.assign(made, { value: own[name] ?? "", oninput: () => ((own[name] = made.value), this.edited()) });
    };
    const row = (own, at) => {
      const of = (label) => `${label} of case ${at + 1}`;
      const file = field("input", own, "file", of("File"));
      file.setAttribute("list", "bench-files");
      return make("li", {},
        file,
        field("textarea", own, "question", of("Question")),
        field("textarea", own, "expected", of("Expected")),
        field("select", own, "check", of("Check"), ...Object.entries(CHECKS).map(([value, textContent]) => make("option", { value, textContent }))),
        field("input", own, "tolerance", of("Tolerance")),
        make("button", { textContent: "✕", ariaLabel: `Delete case ${at + 1}`, onclick: () => (this.cases.splice(at, 1), this.showCases(), this.edited(), save()) }),
        own.columns && make("label", { className: "turns" }, "Columns ", field("input", own, "columns", of("Columns"))),
        own.earlier_turns && make("details", { className: "turns" },
          make("summary", { textContent: `Asked after ${own.earlier_turns.length} earlier turn${own.earlier_turns.length === 1 ? "" : "s"}` }),
          ...own.earlier_turns.map((turn, number) =>
            make("div", {}, ...[["file", "File"], ["question", "Question"], ["answer", "Answer"]].map(([name, label]) => field("textarea", turn, name, of(`${label} in turn ${number + 1}`)))),
          ),
        ),
      );
    };
    const link = (text, action) => make("button", { className: "link", textContent: text, onclick: () => (action(), this.showCases(true)) });
    this.part(".cases").replaceChildren(
      make("details", { open },
        make("summary", { textContent: `${count(this.cases.length)} case${this.cases.length === 1 ? "" : "s"}` }),
        make("label", {}, "Name ", field("input", this, "name", "Name of the suite")),
        make("ol", {}, ...this.cases.slice(0, this.shown).map(row)),
        this.cases.length > this.shown ? link("Show more", () => (this.shown += CASES_SHOWN)) : link("Add a case", () => (this.shown = Math.max(this.shown, this.cases.push({})))),
        make("datalist", { id: "bench-files" }, ...this.files.slice(0, 1000).map((value) => make("option", { value }))),
      ),
      make("p", { className: "problem", role: "status", textContent: this.problem }),
    );
  }
}
