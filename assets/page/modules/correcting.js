// The dialog of a sent clip's or recording's transcript: play it, correct it, and save it as a file.

import { Opening } from "./choosing.js";
import { clockTime } from "./clock.js";
import { save } from "./taking.js";

/** @typedef {import("./choosing.js").Line} Line */

class Correcting extends Opening {
  /** @param {import("./choosing.js").Card} card */
  constructor(card) {
    super("correcting", card.name, card);
    this.player = this.part("video", HTMLVideoElement);
    this.list = this.part(".lines", HTMLElement);
    this.search = this.part("[type=search]", HTMLInputElement);
    /** @type {Line[]} */
    this.lines = [];
    /** @type {Set<Line>} Those whose new words the server does not have yet. */
    this.unsaved = new Set();
    /** One request at a time, so that an older wording cannot arrive last. */
    this.saving = Promise.resolve();

    this.playFrom(card.url);
    this.list.replaceChildren();
    this.search.value = "";
    this.form.oninput = (event) => {
      event.stopPropagation();
      if (event.target === this.search) this.showMatches(this.lines);
    };
    this.form.onsubmit = (event) => {
      event.preventDefault();
      if (document.activeElement !== this.search) this.finish();
    };
    this.dialog.oncancel = (event) => {
      event.preventDefault();
      this.finish();
    };
    for (const button of this.inputs("[name=kind]")) button.onclick = () => this.download(button.value);
    this.readLines({ ...card.sent }, (lines) => this.list.append(...lines.map((line) => this.item(line))));
  }

  /** @param {Line} line */
  item(line) {
    this.lines.push(line);
    const label = clockTime(Math.floor(line.start));
    const time = mull.make("button", { type: "button", textContent: label, title: "Play from here" });
    time.onclick = () => {
      this.player.currentTime = line.start;
      this.player.play().catch(() => {}); // a pause that comes first is no failure
    };
    const words = mull.make("span", { textContent: line.text, dir: "auto", contentEditable: "plaintext-only" });
    Object.assign(words, { role: "textbox", ariaLabel: `Said at ${label}` });
    words.oninput = () => {
      line.text = words.textContent ?? "";
      this.unsaved.add(line);
    };
    words.onblur = () => this.keep();
    words.onkeydown = (event) => {
      if (event.key !== "Enter" || event.isComposing) return;
      event.preventDefault();
      words.blur();
    };
    return mull.make("li", {}, time, words);
  }

  keep() {
    this.saving = this.saving.then(async () => {
      const changed = [...this.unsaved];
      if (!changed.length) return;
      this.unsaved.clear();
      if (await this.ask("correct", { ...this.card.sent, lines: changed })) {
        this.complain("");
        this.tell("Saved. From your next question or a Retry, the model reads these words.");
      } else for (const line of changed) this.unsaved.add(line);
    });
    return this.saving;
  }

  /** The first time that corrections cannot be saved, it stays open. */
  async finish() {
    await this.keep();
    if (!this.unsaved.size || this.hasWarned) return this.dialog.close();
    this.hasWarned = true;
    this.tell("Your corrections are not saved. Press Done to try once more and close.");
  }

  /** @param {string} kind */
  async download(kind) {
    const written = await this.ask("transcript", { lines: this.lines, kind });
    if (written) save(`${this.card.name.replace(/\.\w+$/, "")}.${kind}`, written.text);
  }
}

mull.hear("open-transcript", (card) => new Correcting(card));
