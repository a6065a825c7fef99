// The dialog of a document: choose its pages and their form, and see each as the model gets it. Once sent, it is only read.

import { Opening } from "./choosing.js";

const TYPING_MILLISECONDS = 300;

/** @typedef {{ text?: string, pictures?: string[], caption?: string }} Part */

/**
 * Returns rising numbers as they would be typed: 1-3, 7.
 * @param {number[]} numbers
 */
function asTyped(numbers) {
  const taken = new Set(numbers);
  const firsts = numbers.filter((number) => !taken.has(number - 1));
  const lasts = numbers.filter((number) => !taken.has(number + 1));
  return firsts.map((first, place) => (first === lasts[place] ? first : `${first}-${lasts[place]}`)).join(", ");
}

/** @param {Part} part */
function shown({ text, pictures = [], caption }) {
  if (text !== undefined) return mull.make("pre", { textContent: text.trim() });
  const images = pictures.map((src) => mull.make("img", { src, alt: "" }));
  return mull.make("figure", {}, ...images, mull.make("figcaption", { textContent: caption }));
}

class Pages extends Opening {
  /** @param {import("./choosing.js").Card} card */
  constructor(card) {
    super("pages", card.name, card);
    this.typed = this.part("[name=pages]", HTMLInputElement);
    this.how = this.part("[name=form]", HTMLSelectElement);
    this.titles = this.part("[name=shown]", HTMLSelectElement);
    this.sheet = this.part(".sheet", HTMLElement);
    this.number = card.choice.pages?.[0] ?? 1;
    /** Counts the requests, so that only the latest is shown. */
    this.requests = 0;
    this.timer = 0;

    this.part(".unit", HTMLElement).textContent = `${card.unit[0].toUpperCase()}${card.unit.slice(1)}s`;
    this.typed.value = asTyped(card.choice.pages ?? []);
    this.how.value = card.choice.form ?? "";
    this.part("[value=pictures]", HTMLElement).hidden = card.kind !== "pages";
    this.part("[value=source]", HTMLElement).hidden = !card.has_source;
    this.dialog.classList.toggle("sent", Boolean(card.sent));
    this.part(".cancel", HTMLElement).textContent = card.sent ? "Close" : "Cancel";
    const original = this.part(".original", HTMLAnchorElement);
    original.href = card.url;
    original.textContent = card.url.endsWith(".pdf") ? "Open the PDF" : "Save the file";
    if (card.url.endsWith(".pdf")) original.removeAttribute("download");
    else original.download = card.name;
    this.how.closest("label")?.toggleAttribute("hidden", card.kind === "text" && !card.has_source);
    this.titles.replaceChildren();
    this.sheet.replaceChildren();
    const opened = this.refresh(); // which tells how many there are
    this.part(".back", HTMLElement).onclick = () => opened.then(() => this.turnTo(this.number - 1));
    this.part(".next", HTMLElement).onclick = () => opened.then(() => this.turnTo(this.number + 1));
    this.form.oninput = (event) => {
      event.stopPropagation();
      clearTimeout(this.timer);
      if (event.target === this.titles) this.turnTo(Number(this.titles.value));
      else this.timer = setTimeout(() => this.refresh(), event.target === this.typed ? TYPING_MILLISECONDS : 0);
    };
    this.form.onsubmit = async (event) => {
      event.preventDefault();
      clearTimeout(this.timer);
      const page = await this.fetchPage(0); // no page, only whether the choice can be had
      if (!page) return;
      this.choose({ pages: page.pages, form: this.how.value || null });
      this.dialog.close();
    };
  }

  /** @param {number} number */
  turnTo(number) {
    if (number < 1 || number > this.titles.length) return;
    this.number = number;
    this.refresh();
  }

  /** @param {number} number */
  fetchPage(number) {
    if (this.card.sent) return this.ask("page", { ...this.card.sent, number });
    const upload = { path: this.card.path, encoding: this.card.choice.encoding, form: this.how.value || null };
    return this.ask("page", { upload, typed: this.typed.value, number, detail: this.card.detail });
  }

  async refresh() {
    const request = ++this.requests;
    /** @type {{ titles: string[], parts: Part[] } | null} */
    const page = await this.fetchPage(this.number);
    if (!page || request !== this.requests) return;
    this.complain("");
    const options = page.titles.map((title, index) => {
      const number = String(index + 1);
      const textContent = title.startsWith(`${this.card.unit} ${number} `) ? title : `${number}. ${title}`;
      return mull.make("option", { value: number, textContent });
    });
    this.titles.replaceChildren(...options);
    this.titles.value = String(this.number);
    const leftOut = mull.make("p", { className: "hint", textContent: `This ${this.card.unit} is left out.` });
    const parts = page.parts.filter(({ text }) => text?.trim() !== "");
    this.sheet.replaceChildren(...(parts.length ? parts.map(shown) : [leftOut]));
    this.sheet.scrollTop = 0;
  }
}

mull.hear("open-pages", (card) => new Pages(card));
