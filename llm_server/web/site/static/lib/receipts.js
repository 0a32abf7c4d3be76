import { el } from "./dom.js";
import { duration, keyName, moment, money, number, withoutAdvice, words } from "./format.js";
import { showProblem } from "./notices.js";
import { Pager } from "./pager.js";
import { Table } from "./table.js";

const notes = (one) => [
  one.summary,
  one.audio_seconds && `${duration(one.audio_seconds)} of speech.`,
  one.person && `For ${one.person}.`,
  withoutAdvice(one.cause),
  one.retry_at > Date.now() / 1000 && `It can be tried again from ${moment(one.retry_at)}.`,
  one.repeats && `And ${number(one.repeats)} more like it.`,
  Object.entries(one.changed).map((pair) => pair.join(" ")).join("; "),
].filter(Boolean).join(" ");

const nameOf = (key) => (key ? keyName(key) || "the member's page" : "another key, such as a front end's");

const tokens = (one) => one.prompt_tokens !== undefined && [
  el("span.nowrap", `${number(one.prompt_tokens)} in, ${number(one.completion_tokens)} out`),
  one.cached_tokens > 0 && el("small", `${number(one.cached_tokens)} cached`),
];

// A member's requests, a page at a time. `read` gets a page's place, and `keyOf` gives the key that has an id.
export class Receipts {
  #read;
  #table;
  #pager = new Pager(50, () => this.refresh().catch(showProblem));

  constructor(read, keyOf) {
    this.#read = read;
    this.#table = new Table("recent", {
      Time: (one) => [moment(one.time), el("small.id", one.id)],
      Result: (one) => el(one.status === 200 ? "span.up" : "span.refused", words(one.outcome)),
      "Model and key": ({ model, key_id: id }) => [el("span.name", model), id && el("small.name", nameOf(keyOf(id)))],
      Tokens: tokens,
      Counted: (one) => [one.idle_lane ? "as a batch" : number(one.charged_tokens), one.money && el("small", `${money(one.money)} in money`)],
      Notes: (one) => el("span.name", notes(one)),
    }, { key: (one) => one.id, empty: "No requests in the last week, other than lines of batches." });
    this.node = el("div", this.#table.node, this.#pager.node);
  }

  async refresh() {
    const { offset, limit } = this.#pager;
    const { data, total } = await this.#read({ offset, limit });
    if (offset !== this.#pager.offset) return; // they have moved on since
    this.#table.show(data);
    this.#pager.show(total);
  }
}
