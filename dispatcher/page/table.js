// A table that shows its first rows, and on request all of them or those that match a filter.

import { children, count, fromTemplate, write } from "./text.js";

const FIRST_ROWS = 8;

export class Table {
  #items = [];
  #total = 0;
  #all = false;

  /** A column is a heading, the text of an item's cell, and perhaps a class. */
  constructor(parent, columns) {
    const element = parent.appendChild(fromTemplate("table"));
    this.columns = columns;
    this.part = (selector) => element.querySelector(selector);
    const headings = this.#fill(this.part("thead tr"), "th", columns.map(([heading]) => heading));
    headings.forEach((cell) => (cell.scope = "col"));
    this.part("input").addEventListener("input", () => this.#draw());
    this.part("button").addEventListener("click", () => {
      this.#all = !this.#all;
      this.#draw();
    });
  }

  /** `total` also counts the items that the dispatcher left out. */
  show(items, total) {
    this.#items = items;
    this.#total = total;
    this.#draw();
  }

  #fill(row, tag, texts) {
    const cells = children(row, texts.length, () => document.createElement(tag));
    cells.forEach((cell, i) => {
      cell.className = this.columns[i][2] ?? "";
      write(cell, texts[i]);
    });
    return cells;
  }

  #draw() {
    const filter = this.part("input").value.trim().toLowerCase();
    const matching = this.#items
      .map((item) => this.columns.map(([, text]) => text(item)))
      .filter((texts) => texts.some((text) => text.toLowerCase().includes(filter)));
    const shown = this.#all ? matching : matching.slice(0, FIRST_ROWS);
    const rows = children(this.part("tbody"), shown.length, () => document.createElement("tr"));
    rows.forEach((row, i) => this.#fill(row, "td", shown[i]));
    this.part("footer").hidden = this.#total <= FIRST_ROWS && !filter;
    this.part("button").hidden = matching.length <= FIRST_ROWS;
    write(this.part("button"), this.#all ? "Show fewer" : "Show all");
    write(this.part("footer span"), `${count(shown.length)} of ${count(this.#total)}`);
  }
}
