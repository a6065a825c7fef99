// What the dialogs that choose a part of an upload have in common.

/**
 * @typedef {object} Choice
 * @property {[number, number] | null} [span]
 * @property {number[] | null} [pages]
 * @property {string | null} [form]
 * @property {number[] | null} [region]
 * @property {string | null} [encoding]
 */

/**
 * An upload, with what its card knows of it.
 * @typedef {object} Card
 * @property {string} path
 * @property {string} url
 * @property {string} name
 * @property {Choice} choice
 * @property {string} kind
 * @property {number} duration
 * @property {string} unit
 * @property {object} [detail]
 * @property {string[]} subtitles The paths of those in the draft.
 */

/** One opening of a dialog. Its handlers are set anew each time, and late answers for an earlier one are dropped. */
export class Opening {
  /**
   * @param {string} id
   * @param {string} title
   * @param {Card} card
   */
  constructor(id, title, card) {
    this.dialog = /** @type {HTMLDialogElement} */ (document.getElementById(id));
    this.card = card;
    this.closed = false;
    this.form = this.part("form", HTMLFormElement);
    this.part("h2", HTMLElement).textContent = title;
    this.part(".cancel", HTMLElement).onclick = () => this.dialog.close();
    this.dialog.onclose = () => {
      this.closed = true;
      for (const player of this.dialog.querySelectorAll("video")) player.pause();
    };
    this.complain("");
    this.dialog.showModal();
  }

  /**
   * @template {Element} T
   * @param {string} selector
   * @param {new () => T} _kind
   */
  part(selector, _kind) {
    return /** @type {T} */ (this.dialog.querySelector(selector));
  }

  /** @param {string} selector */
  inputs(selector) {
    return /** @type {HTMLInputElement[]} */ ([...this.dialog.querySelectorAll(selector)]);
  }

  /** @param {string} problem */
  complain(problem) {
    this.part(".problem", HTMLElement).textContent = problem;
  }

  /**
   * Returns the server's answer, or null if it refused, which is then shown, or if the dialog has been closed.
   * @param {string} route
   * @param {object} body
   */
  async ask(route, body) {
    try {
      const answer = await mull.call(`uploads/${route}`, body);
      return this.closed ? null : answer;
    } catch (error) {
      if (!this.closed) this.complain(/** @type {Error} */ (error).message);
      return null;
    }
  }

  /** @param {Choice} choice */
  choose(choice) {
    mull.tell("choose", { path: this.card.path, choice });
  }
}
