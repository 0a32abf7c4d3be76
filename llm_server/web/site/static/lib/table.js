import { el, fill } from "./dom.js";
import { number } from "./format.js";

// A table that can be filled again and again, without taking the focus or the pointer's target away.
// `columns` maps each heading to a function from a row to its text, number or nodes.
export class Table {
  #columns;
  #key;
  #rows = new Map();
  #body = el("tbody");
  #empty;
  #table;

  constructor(id, columns, { key = JSON.stringify, empty }) {
    this.#columns = Object.entries(columns);
    this.#key = key;
    this.#empty = el("p.muted", { hidden: true }, empty);
    const head = el("tr", this.#columns.map(([name]) => el("th", { scope: "col" }, name)));
    this.#table = el("table", { hidden: true }, el("thead", head), this.#body);
    this.node = el("div.card.table", { id }, this.#table, this.#empty);
  }

  show(rows) {
    const next = new Map(rows.map((row) => [this.#key(row), this.#update(row)]));
    const nodes = [...next.values()];
    for (const [key, node] of this.#rows) if (!next.has(key)) node.remove();
    nodes.forEach((node, at) => this.#body.children[at] === node || this.#body.insertBefore(node, this.#body.children[at] ?? null));
    this.#rows = next;
    this.#table.hidden = !nodes.length;
    this.#empty.hidden = nodes.length > 0;
    return this;
  }

  #update(row) {
    const node = this.#rows.get(this.#key(row)) ?? el("tr");
    this.#columns.forEach(([name, read], at) => {
      const value = read(row);
      const cell = el(name ? "td" : "td.actions");
      cell.dataset.label = name; // a phone shows it in place of the heading
      fill(cell, typeof value === "number" ? number(value) : value || null);
      if (!node.children[at]) node.append(cell);
      else if (!node.children[at].isEqualNode(cell)) node.children[at].replaceWith(cell);
    });
    return node;
  }
}
