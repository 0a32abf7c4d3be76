import { button, el } from "./dom.js";
import { number } from "./format.js";

// Says which part of a list is shown, and moves through it.
export class Pager {
  offset = 0;
  #words = el("span.muted");
  #back;
  #next;
  #onMove;
  #typing;

  constructor(limit, onMove) {
    const move = (by) => () => {
      this.offset = Math.max(0, this.offset + by);
      onMove();
    };
    this.limit = limit;
    this.#onMove = onMove;
    this.#back = button("Previous", move(-limit));
    this.#next = button("Next", move(limit));
    this.node = el("div.row.pager", { hidden: true }, this.#words, el("div.tools", this.#back, this.#next));
  }

  // For a filter that is being typed: back to the first page, once they pause.
  restartSoon() {
    this.offset = 0;
    clearTimeout(this.#typing);
    this.#typing = setTimeout(this.#onMove, 250);
  }

  show(total) {
    if (this.offset > 0 && this.offset >= total) {
      // The last row of this page has gone, so the page before it is shown.
      this.offset = Math.max(0, Math.ceil(total / this.limit) - 1) * this.limit;
      setTimeout(this.#onMove);
    }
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
