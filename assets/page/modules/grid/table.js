// A batch's cells as the server sent them, in the order in which the grid shows them.

/**
 * @typedef {{ name: string, kind: string, choices: string[], per_item: boolean }} Column
 *
 * @typedef {object} Cell
 * @property {string} text
 * @property {boolean} corrected
 * @property {string} model What the model gave.
 * @property {number | null} probability
 * @property {string} problem
 * @property {number} certainty The model's, whatever has been corrected since.
 * @property {boolean} unsure
 *
 * @typedef {object} AnsweredFile
 * @property {number} task
 * @property {string} case
 * @property {string} name
 * @property {string} version
 * @property {string | null} error
 * @property {string[]} notes
 * @property {Cell[][]} lines
 *
 * @typedef {{ file: AnsweredFile, item: number, cells: Cell[] }} Line
 * @typedef {{ line: number, column: number }} Place
 */

/**
 * It does not change with a correction, so a row stays where it is while someone works on it.
 * @param {AnsweredFile} file
 */
function leastCertainty(file) {
  if (file.error) return -1;
  return file.lines.flat().reduce((least, cell) => Math.min(least, cell.certainty), 1);
}

export class Table {
  /** @type {Column[]} */
  columns = [];
  /** @type {AnsweredFile[]} */
  files = [];
  /** @type {Line[]} */
  lines = [];
  unsureFirst = true;

  get hasItems() {
    return this.columns.some((column) => column.per_item);
  }

  /**
   * @param {Column[]} columns
   * @param {AnsweredFile[]} files
   */
  fill(columns, files) {
    this.columns = columns;
    this.files = files;
    this.arrange();
  }

  /** @param {AnsweredFile[]} changed */
  replace(changed) {
    const byCase = new Map(changed.map((file) => [file.case, file]));
    this.files = this.files.map((file) => byCase.get(file.case) ?? file);
    this.arrange();
  }

  arrange() {
    const ranked = this.files.map((file) => ({ file, rank: this.unsureFirst ? leastCertainty(file) : 0 }));
    ranked.sort((one, other) => one.rank - other.rank);
    this.lines = ranked.flatMap(({ file }) => file.lines.map((cells, item) => ({ file, item, cells })));
  }

  /**
   * Returns where a line of an earlier arrangement is now, or 0 if it is gone.
   * @param {Line | undefined} line
   */
  numberOf(line) {
    const number = this.lines.findIndex(({ file, item }) => file.case === line?.file.case && item === line.item);
    return Math.max(number, 0);
  }

  /**
   * Whether the cell only repeats that of its file's first line.
   * @param {Line} line
   * @param {number} column
   */
  repeats(line, column) {
    return line.item > 0 && !this.columns[column].per_item;
  }

  /**
   * Returns the places of the cells that pass the test, in reading order.
   * @param {(cell: Cell) => boolean} test
   * @returns {Place[]}
   */
  placesWhere(test) {
    return this.lines.flatMap((line, number) =>
      line.cells.flatMap((cell, column) =>
        test(cell) && !this.repeats(line, column) ? [{ line: number, column }] : [],
      ),
    );
  }

  /**
   * Returns the next unsure cell after this one, going on from the top. Undefined if there is no other.
   * @param {Place} here
   */
  nextUnsure(here) {
    const distance = (/** @type {Place} */ place) => place.line - here.line || place.column - here.column;
    const others = this.placesWhere((cell) => cell.unsure).filter((place) => distance(place) !== 0);
    return others.find((place) => distance(place) > 0) ?? others[0];
  }
}
