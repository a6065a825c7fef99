// What the dialogs that look into a file have in common.

import { linesOf } from "./lines.js";

/** @typedef {{ start: number, end: number, text: string }} Line */

/**
 * @typedef {object} Choice
 * @property {[number, number] | null} [span]
 * @property {number[] | null} [pages]
 * @property {string | null} [form]
 * @property {number[] | null} [region]
 * @property {string | null} [encoding]
 */

/**
 * An upload, with what its card knows of it; or a file that has been sent.
 * @typedef {object} Card
 * @property {string} path
 * @property {string} url
 * @property {string} name
 * @property {Choice} choice
 * @property {string} kind
 * @property {number} duration
 * @property {string} unit
 * @property {object} [detail]
 * @property {boolean} [has_source]
 * @property {boolean} [unheard]
 * @property {string} [speech]
 * @property {{ chat: string, turn: number, file: number }} [sent]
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
    this.routes = card.sent ? "sent" : "uploads";
    this.closing = new AbortController();
    this.form = this.part("form", HTMLFormElement);
    this.part("h2", HTMLElement).textContent = title;
    for (const cancel of this.inputs(".cancel")) cancel.onclick = () => this.dialog.close();
    this.dialog.onclose = () => {
      this.closing.abort();
      for (const player of this.dialog.querySelectorAll("video")) player.pause();
    };
    this.complain("");
    this.dialog.showModal();
  }

  get closed() {
    return this.closing.signal.aborted;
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
      const answer = await mull.call(`${this.routes}/${route}`, body);
      return this.closed ? null : answer;
    } catch (error) {
      if (!this.closed) this.complain(/** @type {Error} */ (error).message);
      return null;
    }
  }

  /** @param {string} state */
  tell(state) {
    this.part(".state", HTMLElement).textContent = state;
  }

  /** @param {string} url */
  playFrom(url) {
    const player = this.part("video", HTMLVideoElement);
    player.hidden = true; // until it is plain that this browser can play it
    player.onloadeddata = () => {
      player.hidden = false;
      player.classList.toggle("sound", !player.videoWidth);
    };
    player.src = url;
  }

  /**
   * The server listens, if it must, for as long as the dialog is open.
   * @param {object} body
   * @param {(lines: Line[]) => void} add
   */
  async readLines(body, add) {
    const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
    this.tell("");
    try {
      const response = await fetch(`page/${this.routes}/lines`, { ...request, signal: this.closing.signal });
      if (!response.ok || !response.body) throw new Error(response.statusText);
      for await (const json of linesOf(response.body)) {
        const { lines, done, problem, stage, fraction } = JSON.parse(json);
        if (lines.length) add(lines);
        this.tell(done ? "" : `${stage}… ${Math.floor(100 * fraction)}%`);
        if (problem) this.complain(problem);
      }
    } catch {
      if (!this.closed) this.complain("The transcript could not be fetched: close this, and open it again.");
    }
  }

  /**
   * Hides the lines that lack a word of the search.
   * @param {Line[]} lines
   */
  showMatches(lines) {
    const words = this.part("[type=search]", HTMLInputElement).value.toLowerCase().split(/\s+/);
    const items = this.part(".lines", HTMLElement).children;
    for (const [number, { text }] of lines.entries()) {
      items[number].toggleAttribute("hidden", !words.every((word) => text.toLowerCase().includes(word)));
    }
  }

  /** @param {Choice} choice */
  choose(choice) {
    mull.tell("choose", { path: this.card.path, choice });
  }
}
