// The keyboard and the mouse in a grid: moving about, and correcting a cell in place.

/** @import { Rows } from "./rows.js" */
/** @import { Line, Place } from "./table.js" */

/**
 * @typedef {object} Actions
 * @property {(line: Line, column: number, text: string | null) => Promise<boolean>} save Says whether it was taken.
 * @property {() => void} moved
 * @property {() => void} closed The editor is gone, so the rows may be drawn afresh.
 */

/** @param {KeyboardEvent} event */
function isCharacter({ key, ctrlKey, metaKey, altKey }) {
  const isShortcut = metaKey || (ctrlKey && !altKey); // AltGr counts as Ctrl and Alt
  return [...key].length === 1 && !isShortcut;
}

/** @param {KeyboardEvent} event */
const isUndo = ({ key, ctrlKey, metaKey }) => (ctrlKey || metaKey) && key === "z";

export class Editing {
  /** @type {HTMLTextAreaElement | null} */
  editor = null;
  /** @type {KeyboardEvent[] | null} The keys pressed while a value is on its way to the server. */
  #typedAhead = null;

  /**
   * @param {Rows} rows
   * @param {Actions} actions
   */
  constructor(rows, actions) {
    this.rows = rows;
    this.actions = actions;
    rows.element.addEventListener("keydown", (event) => {
      if (event.isComposing || !rows.table.lines.length) return;
      if (this.#take(event)) event.preventDefault();
    });
    rows.body.addEventListener("mousedown", (event) => this.#point(event));
  }

  /** @param {Place} place */
  moveTo(place) {
    if (this.editor) return this.editor.focus(); // its value has not been taken, and must not move to another cell
    this.rows.choose(place);
    this.actions.moved();
  }

  /**
   * A click on the cell that is selected opens it, so a phone needs no double tap.
   * @param {MouseEvent} event
   */
  #point(event) {
    const place = this.rows.placeOf(event.target);
    if (!place || event.button !== 0 || event.target === this.editor) return;
    event.preventDefault(); // or the browser would take the focus from an editor that has just opened
    if (this.editor) return this.#leave(place);
    this.rows.element.focus({ preventScroll: true });
    if (this.rows.chosenCell?.contains(/** @type {Node} */ (event.target))) this.#open();
    else this.moveTo(place);
  }

  /**
   * Saves what was typed. A value that was only looked at is not confirmed by that: only Enter and Tab do so.
   * @param {Place} [next]
   */
  #leave(next) {
    if (this.editor?.value !== this.editor?.defaultValue) return void this.#save(next);
    if (next) this.rows.choose(next);
    this.#close();
  }

  /**
   * Says whether the key was for the grid, and not for the browser.
   * @param {KeyboardEvent} event
   */
  #take(event) {
    if (!this.#typedAhead) return this.editor ? this.#keyInEditor(event) : this.#keyInGrid(event);
    this.#typedAhead.push(event);
    return true;
  }

  /** @param {KeyboardEvent} event */
  #replay(event) {
    if (this.#take(event) || !this.editor) return;
    if (isCharacter(event)) this.editor.value += event.key;
    if (event.key === "Backspace") this.editor.value = this.editor.value.slice(0, -1);
  }

  /** @param {KeyboardEvent} event */
  #keyInGrid(event) {
    const { chosen, inView, table } = this.rows;
    const { line, column } = chosen;
    const withControl = event.ctrlKey || event.metaKey;
    /** @type {Record<string, Place>} */
    const moves = {
      ArrowUp: { line: line - 1, column },
      ArrowDown: { line: line + 1, column },
      ArrowLeft: { line, column: column - 1 },
      ArrowRight: { line, column: column + 1 },
      PageUp: { line: line - inView, column },
      PageDown: { line: line + inView, column },
      Home: { line: withControl ? 0 : line, column: 0 },
      End: { line: withControl ? table.lines.length : line, column: table.columns.length },
    };
    if (event.key in moves) this.moveTo(moves[event.key]);
    else if (event.key === "Enter" || event.key === "F2") this.#open();
    else if (event.key === "Delete" || event.key === "Backspace") this.actions.save(table.lines[line], column, "");
    else if (isUndo(event)) this.actions.save(table.lines[line], column, null);
    else if (isCharacter(event)) this.#open(event.key);
    else return false;
    return true;
  }

  /** @param {KeyboardEvent} event */
  #keyInEditor(event) {
    const { chosen, table } = this.rows;
    if (event.key === "Escape") this.#close();
    else if (isUndo(event) && this.editor?.value === this.editor?.defaultValue) {
      this.#close();
      return this.#keyInGrid(event);
    } else if (event.key === "Tab") this.#save({ ...chosen, column: chosen.column + (event.shiftKey ? -1 : 1) });
    else if (event.key === "Enter" && !event.shiftKey) {
      const wasUnsure = table.lines[chosen.line].cells[chosen.column].unsure;
      this.#save(wasUnsure ? (table.nextUnsure(chosen) ?? chosen) : { ...chosen, line: chosen.line + 1 });
    } else return false;
    return true;
  }

  /** @param {string} [typed] The key that opened it, which replaces the cell's text. */
  #open(typed) {
    const { chosen, table } = this.rows;
    this.rows.choose(chosen);
    const line = table.lines[chosen.line];
    const cell = line.cells[chosen.column];
    const label = `${table.columns[chosen.column].name} of ${line.file.name}`;
    const editor = mull.make("textarea", { rows: 1, defaultValue: cell.text, ariaLabel: label });
    editor.onblur = () => this.editor === editor && document.hasFocus() && this.#leave();
    this.editor = editor;
    this.rows.chosenCell?.append(editor);
    editor.focus();
    if (typed) editor.value = typed;
    else editor.select();
  }

  /**
   * The editor stays open, with its text, until the server has taken that.
   * @param {Place} [next]
   */
  async #save(next) {
    if (!this.editor || this.#typedAhead) return;
    const { chosen, table } = this.rows;
    this.#typedAhead = [];
    const taken = await this.actions.save(table.lines[chosen.line], chosen.column, this.editor.value);
    const keys = this.#typedAhead;
    this.#typedAhead = null;
    if (!taken) return;
    if (next) this.rows.choose(next);
    this.#close();
    for (const key of keys) this.#replay(key);
  }

  #close() {
    const editor = this.editor;
    const hadFocus = editor === document.activeElement;
    this.editor = null;
    if (hadFocus) this.rows.element.focus({ preventScroll: true });
    editor?.remove();
    this.actions.closed();
  }
}
