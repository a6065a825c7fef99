// Draws a table's rows. Only those in view are in the page, so their number does not slow scrolling.

/** @import { Line, Place, Table } from "./table.js" */

const { make } = mull;
const ROW_PIXELS = 56; // as in grid.css
const SPARE_ROWS = 6;
const THUMBNAIL_PIXELS = 96;
const RESTING_MILLISECONDS = 120; // the server decodes each picture, so none is asked for in mid-scroll
const WIDTHS = /** @type {Record<string, string>} */ ({ text: "minmax(7rem, 2fr)", date: "minmax(6.8rem, 1fr)" });

export class Rows {
  head = make("div", { className: "grid-head", role: "row", ariaRowIndex: "1" });
  body = make("div", { className: "grid-body", role: "rowgroup" });
  element = make("div", { className: "grid", role: "grid", tabIndex: 0, ariaLabel: "Results" }, this.head, this.body);
  /** @type {Place} */
  chosen = { line: 0, column: 0 };
  /** @type {Map<number, HTMLElement>} */
  #drawn = new Map();
  /** @type {Map<string, HTMLImageElement>} By address. No cache may keep them, so only these do. */
  #loaded = new Map();
  #resting = 0;

  /**
   * @param {Table} table
   * @param {(line: Line, side: number) => string} pictureOf
   */
  constructor(table, pictureOf) {
    this.table = table;
    this.pictureOf = pictureOf;
    this.element.addEventListener("scroll", () => this.#drawInView(), { passive: true });
    new ResizeObserver(() => this.#drawInView()).observe(this.element);
  }

  get inView() {
    return Math.max(Math.floor(this.element.clientHeight / ROW_PIXELS) - 1, 1);
  }

  /** Draws everything afresh. */
  draw() {
    const { columns, lines } = this.table;
    const widths = columns.map((column) => WIDTHS[column.kind] ?? "minmax(5.2rem, 1fr)");
    this.element.style.setProperty("--columns", `var(--file-width) ${widths.join(" ")}`);
    this.element.ariaRowCount = String(lines.length + 1);
    this.head.replaceChildren(
      make("div", { role: "columnheader", textContent: "file" }),
      ...columns.map(({ name, kind, choices }) =>
        make(
          "div",
          { role: "columnheader", className: kind, title: name },
          name,
          make("small", { textContent: choices.join(" | ") || kind }),
        ),
      ),
    );
    this.body.style.height = `${lines.length * ROW_PIXELS}px`;
    this.#drawn.clear();
    this.body.replaceChildren();
    this.#drawInView();
  }

  /**
   * Moves the selection there, or as near as the table allows, and scrolls it into view.
   * @param {Place} place
   */
  choose({ line, column }) {
    const within = (/** @type {number} */ number, /** @type {number} */ count) =>
      Math.max(Math.min(number, count - 1), 0);
    this.chosen = { line: within(line, this.table.lines.length), column: within(column, this.table.columns.length) };
    const top = this.chosen.line * ROW_PIXELS;
    const lowest = top + ROW_PIXELS + this.head.offsetHeight - this.element.clientHeight;
    this.element.scrollTop = Math.min(Math.max(this.element.scrollTop, lowest), top);
    this.#drawInView();
    this.chosenCell?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  get chosenCell() {
    return /** @type {HTMLElement | undefined} */ (this.#drawn.get(this.chosen.line)?.children[this.chosen.column + 1]);
  }

  /**
   * @param {EventTarget | null} target
   * @returns {Place | undefined}
   */
  placeOf(target) {
    for (const [line, row] of this.#drawn) {
      const child = [...row.children].findIndex((cell) => cell.contains(/** @type {Node} */ (target)));
      if (child >= 0) return { line, column: Math.max(child - 1, 0) };
    }
  }

  #drawInView() {
    const top = Math.floor(this.element.scrollTop / ROW_PIXELS);
    const wanted = new Set([this.chosen.line]); // it may hold the editor, and a screen reader is pointed at it
    for (let line = Math.max(top - SPARE_ROWS, 0); line <= top + this.inView + SPARE_ROWS; line++) wanted.add(line);
    for (const [line, row] of this.#drawn) {
      if (wanted.has(line)) continue;
      row.remove();
      this.#drawn.delete(line);
    }
    for (const line of wanted) {
      if (line >= this.table.lines.length || this.#drawn.has(line)) continue;
      const row = this.#row(line);
      const following = [...this.body.children].find((other) => Number(other.ariaRowIndex) > Number(row.ariaRowIndex));
      this.body.insertBefore(row, following ?? null);
      this.#drawn.set(line, row);
    }
    this.#markChosen();
    clearTimeout(this.#resting);
    this.#resting = setTimeout(() => this.#loadPictures(), RESTING_MILLISECONDS);
  }

  #markChosen() {
    const cell = this.chosenCell;
    for (const other of this.body.querySelectorAll("[aria-selected]")) {
      if (other !== cell) other.ariaSelected = null;
    }
    if (!cell) return this.element.removeAttribute("aria-activedescendant");
    cell.ariaSelected = "true";
    this.element.setAttribute("aria-activedescendant", cell.id);
  }

  #loadPictures() {
    for (const picture of /** @type {NodeListOf<HTMLImageElement>} */ (this.body.querySelectorAll("img:not([src])"))) {
      picture.src = picture.dataset.address ?? "";
      this.#loaded.set(picture.dataset.address ?? "", picture);
    }
  }

  /** @param {number} number */
  #row(number) {
    const line = this.table.lines[number];
    const cells = line.cells.map((cell, column) => {
      const shown = make(
        "div",
        { role: "gridcell", id: `cell-${number}-${column}` },
        make("span", { textContent: cell.text }),
      );
      shown.classList.add(this.table.columns[column].kind);
      if (this.table.repeats(line, column)) shown.classList.add("repeated");
      else if (cell.unsure) shown.append(make("i", { className: "unsure", role: "img", ariaLabel: "Unsure" }));
      else if (cell.corrected) shown.append(make("i", { className: "corrected", role: "img", ariaLabel: "Checked" }));
      return shown;
    });
    const row = make("div", { role: "row", ariaRowIndex: String(number + 2) }, this.#heading(line), ...cells);
    row.classList.toggle("failed", Boolean(line.file.error));
    row.style.top = `${number * ROW_PIXELS}px`;
    return row;
  }

  /** @param {Line} line */
  #heading(line) {
    const { name, error } = line.file;
    const heading = make("div", { role: "rowheader", title: error ?? name, className: line.item ? "repeated" : "" });
    const picture = make("img", { alt: "" });
    const address = this.pictureOf(line, THUMBNAIL_PIXELS);
    picture.dataset.address = address;
    if (this.#loaded.has(address)) picture.src = address;
    const cut = name.lastIndexOf("/") + 1;
    heading.append(picture, make("span", {}, make("small", {}, name.slice(0, cut)), name.slice(cut)));
    if (error) picture.replaceWith(make("b", { textContent: "Error" }));
    return heading;
  }
}
