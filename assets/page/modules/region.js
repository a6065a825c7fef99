// The dialog of a picture: drag over a region of it, or type the region's edges.

import { Opening } from "./choosing.js";

const LEAST_SIDE = 8; // pixels; a smaller drag was a click

class Region extends Opening {
  /** @param {import("./choosing.js").Card} card */
  constructor(card) {
    super("region", card.name, card);
    this.image = this.part("img", HTMLImageElement);
    this.edges = this.inputs("[type=number]");
    this.size = [1, 1];
    this.image.removeAttribute("src");
    this.part(".kept", HTMLElement).hidden = true;
    this.part(".whole", HTMLElement).onclick = () => {
      this.choose({ region: null });
      this.dialog.close();
    };
    this.form.oninput = (event) => {
      event.stopPropagation();
      this.outline();
    };
    this.form.onsubmit = () => this.choose({ region: this.isWhole() ? null : this.region() });
    this.image.onpointerdown = (event) => this.drag(event);
    this.load();
  }

  async load() {
    const found = await this.ask("picture", { path: this.card.path });
    if (!found) return;
    this.size = [found.width, found.height];
    this.image.src = found.picture;
    this.image.classList.toggle("tall", found.height > 2 * found.width);
    for (const [place, edge] of this.edges.entries()) edge.max = String(this.size[place % 2]);
    this.show(this.card.choice.region ?? [0, 0, ...this.size]);
  }

  region() {
    return this.edges.map((edge) => edge.valueAsNumber);
  }

  isWhole() {
    return String(this.region()) === String([0, 0, ...this.size]);
  }

  /** @param {number[]} region */
  show(region) {
    for (const [place, edge] of this.edges.entries()) edge.value = String(region[place]);
    this.outline();
  }

  outline() {
    const [left, top, right, bottom] = this.region().map((edge, place) => (100 * edge) / this.size[place % 2]);
    const kept = this.part(".kept", HTMLElement);
    kept.hidden = this.isWhole();
    kept.style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
    this.edges[2].setCustomValidity(left < right ? "" : "Right must be more than Left.");
    this.edges[3].setCustomValidity(top < bottom ? "" : "Bottom must be more than Top.");
  }

  /**
   * Returns the pixel of the original that lies under the pointer.
   * @param {PointerEvent} event
   */
  pixelAt({ clientX, clientY }) {
    const box = this.image.getBoundingClientRect();
    const shares = [(clientX - box.left) / box.width, (clientY - box.top) / box.height];
    return shares.map((share, axis) => Math.round(Math.min(Math.max(share, 0), 1) * this.size[axis]));
  }

  /** @param {PointerEvent} press */
  drag(press) {
    const [startX, startY] = this.pixelAt(press);
    this.image.setPointerCapture(press.pointerId);
    this.image.onpointermove = (move) => {
      if (!this.image.hasPointerCapture(move.pointerId)) return;
      const [x, y] = this.pixelAt(move);
      if (Math.min(Math.abs(x - startX), Math.abs(y - startY)) < LEAST_SIDE) return;
      this.show([Math.min(x, startX), Math.min(y, startY), Math.max(x, startX), Math.max(y, startY)]);
    };
  }
}

mull.hear("open-region", (card) => new Region(card));

/** A picture that is in the chat already is attached again, and its dialog opens once it has a card. */
mull.hear("region-of", async (/** @type {{ digest: string, name: string }} */ { digest, name }) => {
  const response = await fetch(`media/${digest}/original`);
  if (!response.ok) return mull.tell("trouble", `${name} is missing from Mull's folder.`);
  mull.tell("open-when-read", name);
  mull.attach([new File([await response.blob()], name)]);
});
