// The Suites view: a pane whose files come with cases, which can be edited. Each edit is saved as it is made.
const CHECKS = { "": "Guess", exact: "Exact", contains: "Contains", pattern: "Pattern", number: "Number", json: "JSON fields", box: "Box overlap" };
const CASES_SHOWN = 100;

class SuitePane extends Pane {
  cases = [];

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

  async choose(tray) {
    this.tray = tray;
    await this.load();
    await this.follow(undefined);
  }

  async load() {
    await this.list();
    Object.assign(this, this.tray ? await call(`bench/suites/${this.tray}`) : { cases: [], files: [], missing: [] }, { unsaved: false, shown: CASES_SHOWN });
    this.showCases();
  }

  async open(run) {
    await super.open(run);
    await this.load();
  }

  // Another window, or the Chat tab, may have added a case.
  arrive() {
    if (!this.unsaved) this.attempt(() => this.load());
  }

  showFiles() {
    this.part(".dropped").textContent = this.tray ? "Drop pictures or clips to add cases, or another suite's file with its media" : this.invitation;
  }

  take(promised) {
    this.attempt(async () => {
      const files = await promised;
      if (!this.tray || files.some(([path]) => /\.(csv|tsv|jsonl|ndjson|xlsx)$/i.test(path)) || (files.length === 1 && /\.json$/i.test(files[0][0]))) {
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
      await this.store(files);
      const named = (path) => this.cases.some(({ file }) => file.toLowerCase().includes(path.split("/").pop().toLowerCase()));
      const added = files.map(([path]) => path).filter((path) => this.files.includes(path) && !named(path));
      this.cases.push(...added.map((file) => ({ file, question: this.cases.at(-1)?.question ?? "" })));
      this.showCases(added.length > 0 || undefined);
      if (!added.length) await this.save();
    });
  }

  async save() {
    const { missing, problem, revision } = await call(`bench/suites/${this.tray}`, { name: this.name, cases: this.cases, revision: this.revision });
    Object.assign(this, { missing, revision, unsaved: Boolean(problem) });
    this.part(".cases .problem").textContent = problem ? `Not saved yet. ${problem}` : missing.join(" ");
    return problem;
  }

  async start() {
    const problem = await this.save();
    if (problem) throw new Error(problem);
    this.part(".cases details").open = false;
    await super.start();
  }

  showCases(open = this.part(".cases details")?.open || this.cases.length <= 8) {
    this.showFiles();
    if (!this.tray) return this.part(".cases").replaceChildren();
    const save = () => this.attempt(() => this.save());
    const field = (tag, own, name, label, ...children) => {
      const made = make(tag, { ariaLabel: label, onchange: save, ...(tag === "textarea" && { rows: 1 }), ...(tag !== "select" && { placeholder: label.split(" ")[0] }) }, ...children);
      return Object.assign(made, { value: own[name] ?? "", oninput: () => ((own[name] = made.value), (this.unsaved = true)) });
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
        make("button", { textContent: "✕", ariaLabel: `Delete case ${at + 1}`, onclick: () => (this.cases.splice(at, 1), this.showCases(), save()) }),
      );
    };
    const link = (text, action) => make("button", { className: "link", textContent: text, onclick: () => (action(), this.showCases(true)) });
    this.part(".cases").replaceChildren(
      make("details", { open },
        make("summary", { textContent: `${count(this.cases.length)} case${this.cases.length === 1 ? "" : "s"}` }),
        make("label", {}, "Name ", Object.assign(field("input", this, "name", "Name of the suite"), { onchange: () => this.attempt(async () => (await this.save(), this.list())) })),
        make("ol", {}, ...this.cases.slice(0, this.shown).map(row)),
        this.cases.length > this.shown ? link("Show more", () => (this.shown += CASES_SHOWN)) : link("Add a case", () => (this.shown = Math.max(this.shown, this.cases.push({})))),
        make("datalist", { id: "bench-files" }, ...this.files.slice(0, 1000).map((value) => make("option", { value }))),
      ),
      make("p", { className: "problem", role: "status", textContent: this.missing.join(" ") }),
    );
  }
}
