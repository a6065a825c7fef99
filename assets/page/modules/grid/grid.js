// A batch's grid, with its bar above and the selected row's picture beside it.

import { Editing } from "./editing.js";
import { Rows } from "./rows.js";
import { Table } from "./table.js";

/**
 * @import { AnsweredFile, Cell, Column, Line } from "./table.js"
 * @typedef {{ is_table: boolean, columns: Column[], files: AnsweredFile[], affixes: Record<string, string> }} Sheet
 */

const { make } = mull;
const LEGIBLE_PIXELS = 1280;
const LEAST_PAUSE_MILLISECONDS = 500;
const PAUSE_FOR_EACH_FETCHING = 10; // so a long table that is still growing takes a tenth of the server's time
const PICTURE_MILLISECONDS = 80;
const KEYS = "Type to correct. Enter confirms, Delete empties, and Ctrl+Z restores the model's value.";

/** @param {Cell} cell */
function aboutCell({ corrected, text, model, problem, probability }) {
  if (corrected) return text === model ? "You confirmed this." : `Corrected. The model gave ${model || "nothing"}.`;
  if (problem) return `Left empty. ${problem}`;
  return probability === null ? "" : `The model was ${Math.round(100 * probability)}% sure.`;
}

/**
 * @param {string} text
 * @param {() => unknown} onclick
 */
const button = (text, onclick) => make("button", { className: "plain", textContent: text, onclick });

class Grid {
  /** @type {string | null} */
  run = null;
  table = new Table();
  rows = new Rows(this.table, (line, side) => this.#pictureOf(line, side));
  editing = new Editing(this.rows, {
    save: (line, column, text) => {
      const { name } = this.table.columns[column];
      return this.#change("correct", { case: line.file.case, item: line.item, column: name, text });
    },
    moved: () => this.#showChosen(),
    closed: () => {
      this.problem.textContent = "";
      this.#draw();
      this.rows.choose(this.rows.chosen);
      this.#fetchIfDue();
    },
  });
  summary = make("span", { className: "summary", role: "status" });
  unsureFirst = make("input", { type: "checkbox", checked: true, onchange: () => this.#reorder() });
  nextUnsure = button("Next unsure cell", () => this.#goToUnsure());
  makeSuite = button("Make a suite", () => this.#makeSuite());
  addItem = button("Add a row for this file", () => this.#addItem());
  prefix = make("input", { placeholder: "Before each caption", oninput: () => this.#saveAffixes() });
  suffix = make("input", { placeholder: "After each caption", oninput: () => this.#saveAffixes() });
  problem = make("p", { className: "problem", role: "alert" });
  picture = make("img", { alt: "" });
  enlarge = make("a", { target: "_blank", title: "Open the picture" }, this.picture);
  about = make("div", { ariaLive: "polite" });
  #running = false;
  #outdated = false;
  #pausing = false;
  #filledFor = "";
  #changes = 0;
  #pictureTimer = 0;
  /** Requests that change something go one at a time, so the last one typed is the last one saved. */
  #sending = Promise.resolve();

  /** @param {HTMLElement} place */
  constructor(place) {
    this.place = place;
    place.parentElement?.addEventListener("click", (event) => this.#holdExport(event));
    this.makeSuite.title = "Score another model on the cells that you have corrected or confirmed";
    const order = make("label", {}, this.unsureFirst, "Unsure first");
    const affixes = [make("label", {}, "Prefix", this.prefix), make("label", {}, "Suffix", this.suffix)];
    const keys = make("p", { className: "hint keys", textContent: KEYS });
    place.append(
      make("div", { className: "grid-bar of-table" }, this.summary, order, this.nextUnsure, this.makeSuite),
      make("div", { className: "grid-bar of-captions" }, ...affixes),
      make(
        "div",
        { className: "grid-frame" },
        make("div", {}, this.rows.element, keys),
        make("div", { className: "grid-side" }, this.problem, this.about, this.addItem, this.enlarge),
      ),
    );
  }

  /**
   * It is called again whenever the run may have more rows.
   * @param {string | null} run
   * @param {boolean} running
   */
  show(run, running) {
    if (run !== this.run) {
      this.editing.editor = null;
      this.table.fill([], []);
      this.problem.textContent = "";
      this.#draw();
    }
    this.run = run;
    this.#running = running;
    this.#outdated = run !== null;
    this.#fetchIfDue();
  }

  async #fetchIfDue() {
    if (!this.#outdated || this.#pausing || this.editing.editor) return;
    const run = this.run;
    const changes = this.#changes;
    const started = performance.now();
    this.#outdated = false;
    this.#pausing = true;
    const sheet = await mull.call(`bench/runs/${run}/grid`).catch((error) => {
      this.problem.textContent = error.message;
    });
    if (this.editing.editor || changes !== this.#changes) this.#outdated = this.run !== null;
    else if (sheet && run === this.run) this.#fill(sheet);
    const pause = Math.max(LEAST_PAUSE_MILLISECONDS, PAUSE_FOR_EACH_FETCHING * (performance.now() - started));
    setTimeout(
      () => {
        this.#pausing = false;
        this.#fetchIfDue();
      },
      this.#running ? pause : 0,
    );
  }

  /** @param {Sheet} sheet */
  #fill(sheet) {
    const isInUse = this.rows.element.contains(document.activeElement);
    const selected = this.table.lines[this.rows.chosen.line];
    const wasEmpty = !this.table.lines.length;
    const hasGrown = sheet.files.length !== this.table.files.length;
    this.place.classList.toggle("captions", !sheet.is_table);
    this.table.unsureFirst = sheet.is_table && this.unsureFirst.checked;
    this.table.fill(sheet.columns, sheet.files);
    if (this.#filledFor !== this.run) {
      this.#filledFor = this.run ?? "";
      this.prefix.value = sheet.affixes.prefix;
      this.suffix.value = sheet.affixes.suffix;
    }
    if (hasGrown && !isInUse) this.rows.chosen = this.#firstToCheck;
    else this.rows.chosen.line = this.table.numberOf(selected);
    this.#draw();
    if (wasEmpty && hasGrown) this.place.scrollIntoView({ behavior: "smooth" });
  }

  get #firstToCheck() {
    return this.table.placesWhere((cell) => cell.unsure)[0] ?? { line: 0, column: 0 };
  }

  #draw() {
    const unsure = this.table.placesWhere((cell) => cell.unsure).length;
    const checked = this.table.placesWhere((cell) => cell.corrected).length;
    const failed = this.table.files.filter((file) => file.error).length;
    const counts = [`${unsure.toLocaleString("en")} unsure ${unsure === 1 ? "cell" : "cells"}`];
    if (checked) counts.push(`${checked.toLocaleString("en")} checked`);
    if (failed) counts.push(`${failed.toLocaleString("en")} with an error`);
    this.summary.textContent = counts.join(" · ");
    this.nextUnsure.disabled = !unsure;
    this.makeSuite.disabled = !checked;
    this.addItem.hidden = !this.table.hasItems;
    this.place.classList.toggle("empty", !this.table.lines.length);
    this.rows.draw();
    this.#showChosen();
  }

  #showChosen() {
    const line = this.table.lines[this.rows.chosen.line];
    if (!line) return;
    const { name, error, notes } = line.file;
    const cell = line.cells[this.rows.chosen.column];
    const isCaption = this.place.classList.contains("captions");
    const remarks = isCaption ? [this.prefix.value + cell.text + this.suffix.value] : [aboutCell(cell), ...notes];
    this.about.replaceChildren(
      make("b", { textContent: name }),
      make("p", { className: "problem", textContent: error ?? "" }),
      ...remarks.map((remark) => make("p", { textContent: remark })),
    );
    const address = this.#pictureOf(line, LEGIBLE_PIXELS);
    if (this.enlarge.getAttribute("href") === address) return;
    this.enlarge.href = address;
    this.picture.alt = name;
    this.picture.hidden = true; // the last row's picture must not stand beside this row's values
    this.picture.onload = () => {
      this.picture.hidden = this.picture.getAttribute("src") !== address;
    };
    clearTimeout(this.#pictureTimer);
    this.#pictureTimer = setTimeout(() => this.picture.setAttribute("src", address), PICTURE_MILLISECONDS);
  }

  /**
   * @param {Line} line
   * @param {number} side
   */
  #pictureOf({ file }, side) {
    return `page/bench/runs/${this.run}/pictures/${file.task}?side=${side}&of=${file.version}`;
  }

  /**
   * Returns the server's answer, or undefined after showing why it refused.
   * @param {string} action
   * @param {object} body
   */
  #send(action, body) {
    const address = `bench/runs/${this.run}/${action}`;
    const answer = this.#sending.then(async () => {
      this.problem.textContent = "";
      return mull.call(address, body).catch((error) => {
        this.problem.textContent = error.message;
      });
    });
    this.#sending = answer;
    return answer;
  }

  /**
   * @param {string} action
   * @param {object} body
   */
  async #change(action, body) {
    const run = this.run;
    const file = await this.#send(action, body);
    if (!file || run !== this.run) return false;
    this.#changes += 1;
    this.table.replace([file, ...file.copies]);
    if (!this.editing.editor) this.#draw();
    return true;
  }

  /** Waits until all that was typed has been sent. If a value was refused, the focus goes back to it. */
  async #isSettled() {
    await this.#sending;
    await new Promise((resume) => setTimeout(resume)); // the editor closes once it has heard the answer
    this.editing.editor?.focus();
    return !this.editing.editor;
  }

  /**
   * A click on an export leaves the editor, whose value must be in that export.
   * @param {MouseEvent} event
   */
  async #holdExport(event) {
    const link = event.target;
    if (!this.run || !event.isTrusted || !(link instanceof HTMLAnchorElement) || !link.closest(".exports")) return;
    event.preventDefault();
    if (await this.#isSettled()) link.click();
  }

  #saveAffixes() {
    this.#showChosen();
    this.#send("affixes", { prefix: this.prefix.value, suffix: this.suffix.value });
  }

  async #reorder() {
    if (!(await this.#isSettled())) {
      this.unsureFirst.checked = this.table.unsureFirst;
      return;
    }
    this.table.unsureFirst = this.unsureFirst.checked;
    this.table.arrange();
    this.#draw();
    this.editing.moveTo({ line: 0, column: 0 });
  }

  async #goToUnsure() {
    if (!(await this.#isSettled())) return;
    this.rows.element.focus();
    this.editing.moveTo(this.table.nextUnsure(this.rows.chosen) ?? this.rows.chosen);
  }

  async #addItem() {
    if (!(await this.#isSettled())) return;
    const { file } = this.table.lines[this.rows.chosen.line];
    if (!(await this.#change("add-item", { case: file.case }))) return;
    const line = this.table.lines.findLastIndex((other) => other.file.case === file.case);
    this.rows.element.focus();
    this.editing.moveTo({ line, column: this.table.columns.findIndex((column) => column.per_item) });
  }

  async #makeSuite() {
    if (!(await this.#isSettled())) return;
    this.makeSuite.disabled = true;
    const tray = await this.#send("suite", {});
    this.makeSuite.disabled = false;
    if (tray) mull.tell("show-suite", tray);
  }
}

mull.newGrid = (place) => new Grid(place);
