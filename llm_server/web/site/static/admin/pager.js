import { button, el } from "../lib/dom.js";
import { number } from "../lib/format.js";

// Says which part of a list is shown, and moves through it.
export class Pager {
  offset = 0;
  #words = el("span.muted");
  #back;
  #next;

  constructor(limit, onMove) {
    const move = (by) => () => {
      this.offset = Math.max(0, this.offset + by);
      onMove();
    };
    this.limit = limit;
    this.#back = button("Previous", move(-limit));
    this.#next = button("Next", move(limit));
    this.node = el("div.row.pager", { hidden: true }, this.#words, el("div.tools", this.#back, this.#next));
  }

  show(total) {
    const last = Math.min(this.offset + this.limit, total);
    this.#words.textContent = `${number(Math.min(this.offset + 1, total))} to ${number(last)} of ${number(total)}`;
    this.#back.disabled = this.offset === 0;
    this.#next.disabled = last >= total;
    this.node.hidden = !total;
  }

  // For a list that is here whole.
  slice(rows) {
    this.show(rows.length);
    return rows.slice(this.offset, this.offset + this.limit);
  }
}
