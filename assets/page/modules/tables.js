// A table in a reply, in the forms that spreadsheets read.

const FORMULA = /^[-=+@－＝＋＠]/;
const NUMBER = /^[-+]?[$€£¥]?\d[\d.,]*%?$/;

/**
 * An apostrophe keeps a spreadsheet from running a text. A formula of maths comes as its LaTeX.
 * @param {HTMLTableCellElement} cell
 */
function textOf(cell) {
  const plain = /** @type {Element} */ (cell.cloneNode(true));
  for (const maths of plain.querySelectorAll(".katex")) {
    maths.replaceWith(maths.querySelector("annotation")?.textContent ?? "");
  }
  for (const lineBreak of plain.querySelectorAll("br")) lineBreak.replaceWith("\n");
  const text = (plain.textContent ?? "").replaceAll("\n\n", "\n").trim();
  const isOnlyASign = text.length === 1;
  return FORMULA.test(text) && !NUMBER.test(text) && !isOnlyASign ? `'${text}` : text;
}

/** @param {HTMLTableElement} table */
const textsOf = (table) => [...table.rows].map((row) => [...row.cells].map(textOf));

/** @param {HTMLTableElement} table */
export function asCsv(table) {
  const quoted = (/** @type {string} */ text) => (/[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text);
  return textsOf(table)
    .map((texts) => `${texts.map(quoted).join(",")}\r\n`)
    .join("");
}

/** @param {HTMLTableElement} table */
export function asHtml(table) {
  const { make } = mull;
  const rows = textsOf(table).map((texts) => make("tr", {}, ...texts.map((innerText) => make("td", { innerText }))));
  return make("table", {}, ...rows).outerHTML;
}
