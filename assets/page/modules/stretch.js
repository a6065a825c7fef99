// The dialog of a clip or a recording: its scenes and its transcript, from which a stretch is chosen.

import { Opening } from "./choosing.js";
import { clockTime, readTime } from "./clock.js";

/** @typedef {import("./choosing.js").Line} Line */

class Stretch extends Opening {
  /** @param {import("./choosing.js").Card} card */
  constructor(card) {
    super("stretch", card.name, card);
    this.duration = Math.ceil(card.duration * 10) / 10;
    this.sliders = this.inputs("[type=range]");
    this.fields = this.inputs(".time");
    this.player = this.part("video", HTMLVideoElement);
    this.list = this.part(".lines", HTMLElement);
    /** @type {Line[]} */
    this.lines = [];
    /** The line that was clicked last, from which a Shift-click reaches. */
    this.anchor = 0;
    this.span = [0, this.duration];

    for (const slider of this.sliders) slider.max = String(this.duration);
    this.playFrom(card.url);
    this.form.oninput = (event) => this.edited(event);
    this.form.onsubmit = () => {
      const [start, end] = this.span;
      this.choose({ span: start > 0 || end < this.duration ? [start, end] : null });
    };
    this.list.onclick = (event) => this.clicked(event);
    this.part("[type=search]", HTMLInputElement).onkeydown = (event) => {
      if (event.key === "Enter") event.preventDefault();
    };
    this.show(card.choice.span ?? this.span);
    this.showScenes();
    this.showLines();
  }

  async showScenes() {
    const strip = this.part(".scenes", HTMLElement);
    strip.replaceChildren();
    /** @type {{ time: number, picture: string }[] | null} */
    const scenes = await this.ask("scenes", { path: this.card.path });
    for (const [number, { time, picture }] of (scenes ?? []).entries()) {
      const label = clockTime(time < 60 ? time : Math.floor(time));
      const button = mull.make("button", { type: "button" }, mull.make("img", { src: picture, alt: "" }), label);
      button.onclick = (event) => {
        if (event.shiftKey) this.show([time, scenes?.[number + 1]?.time ?? this.duration]);
        this.player.currentTime = time;
      };
      button.title = "Click to go there. Shift-click to take this scene.";
      strip.append(button);
    }
  }

  /** Of the whole, whatever stretch is chosen. */
  showLines() {
    const speech = this.part(".speech", HTMLElement);
    speech.hidden = true;
    this.list.replaceChildren();
    this.part("[type=search]", HTMLInputElement).value = "";
    const { path, subtitles, unheard } = this.card;
    const beside = subtitles.map((path) => ({ path }));
    this.readLines({ upload: { path }, beside, listens: Boolean(unheard || this.card.speech) }, (lines) => {
      for (const line of lines) {
        const time = mull.make("button", { type: "button", textContent: clockTime(Math.floor(line.start)) });
        this.list.append(mull.make("li", {}, time, mull.make("span", { textContent: line.text, dir: "auto" })));
        this.lines.push(line);
      }
      speech.hidden = false;
      this.showMatches(this.lines);
      this.markTaken();
    });
  }

  /**
   * @param {number[]} span
   * @param {EventTarget | null} source The input that is being edited, which keeps what was typed.
   */
  show(span, source = null) {
    const [start, end] = span;
    this.span = span;
    for (const side of [0, 1]) {
      if (this.sliders[side] !== source) this.sliders[side].value = String(span[side]);
      if (this.fields[side] !== source) this.fields[side].value = clockTime(span[side]);
      this.fields[side].setCustomValidity("");
    }
    if (start >= end) this.fields[1].setCustomValidity("The end must come after the start.");
    const percent = (/** @type {number} */ time) => (100 * time) / this.duration;
    Object.assign(this.part(".kept", HTMLElement).style, {
      left: `${percent(start)}%`,
      right: `${100 - percent(end)}%`,
    });
    this.markTaken();
  }

  markTaken() {
    const [start, end] = this.span;
    const isTrimmed = start > 0 || end < this.duration;
    for (const [number, line] of this.lines.entries()) {
      this.list.children[number].classList.toggle("taken", isTrimmed && line.start < end && line.end > start);
    }
  }

  /** @param {Event} event */
  edited(event) {
    event.stopPropagation();
    const input = /** @type {HTMLInputElement} */ (event.target);
    if (input.type === "search") return this.showMatches(this.lines);
    const time = readTime(input.value);
    if (!(time <= this.duration)) {
      return input.setCustomValidity(`Write a time up to ${clockTime(this.duration)}, such as 90 or 1:30.`);
    }
    const side = Math.max(this.sliders.indexOf(input), this.fields.indexOf(input));
    this.show(this.span.with(side, time), input);
    this.player.currentTime = time;
  }

  /** @param {MouseEvent} event */
  clicked(event) {
    const selection = getSelection();
    const clicked = this.numberOf(/** @type {Node} */ (event.target));
    const dragged = [selection?.anchorNode, selection?.focusNode].map((node) => this.numberOf(node));
    if (event.shiftKey && clicked >= 0) this.take([this.anchor, clicked]);
    else if (!selection?.isCollapsed && Math.min(...dragged) >= 0) this.take(dragged);
    else if (clicked >= 0) {
      this.anchor = clicked;
      this.player.currentTime = this.lines[clicked].start;
    }
  }

  /** @param {number[]} numbers Of two lines, in any order. */
  take(numbers) {
    const end = this.lines[Math.max(...numbers)].end;
    this.show([this.lines[Math.min(...numbers)].start, Math.min(end, this.duration)]);
    getSelection()?.removeAllRanges();
  }

  /** @param {Node | null | undefined} node */
  numberOf(node) {
    return [...this.list.children].findIndex((item) => item.contains(node ?? null));
  }
}

mull.hear("open-stretch", (card) => new Stretch(card));
