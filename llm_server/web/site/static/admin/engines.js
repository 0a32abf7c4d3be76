import { badge, button, el, heading } from "../lib/dom.js";
import * as fields from "../lib/fields.js";
import { number } from "../lib/format.js";
import { Table } from "../lib/table.js";
import { api, isAdmin, perform } from "./api.js";

const ACTIONS = {
  Pause: "Nothing more starts on it. Waiting requests keep their place.",
  Drain: "It takes no new request, and finishes those that it has.",
  Resume: "It takes requests again.",
  Restart: "It finishes what it has, and starts with its present settings. If those fail, the old ones come back.",
};

const action = (verb, engine) => button(verb, () => perform(`engines/${verb.toLowerCase()}`, { engine }, {
  title: `${verb} the engine ${engine}`, text: ACTIONS[verb], verb, done: `${verb}: ${engine} has been told.`,
  fields: [["Pause", "Drain"].includes(verb) && fields.text("message", "Message for members", { maxLength: 500 })],
}));

const meter = (used, size) => size && [el("span.nowrap", `${number(used)} of ${number(size)}`), el("progress", { max: size, value: used, ariaHidden: "true" })];

export function engines() {
  const table = new Table("engines", {
    Engine: (row) => [row.engine, el("small", row.models.join(", ")), row.swap_group && el("small", `swap group ${row.swap_group}`)],
    Status: (row) => [
      badge(row.status), row.message && el("small", row.message),
      row.pending.length > 0 && el("small.warn", `Pending until a restart: ${row.pending.join(", ")}`),
      row.pacer === "failed" && el("small.warn", "Its pacer has failed, so chat is slower beside heavy work. Run llm-server doctor."),
      row.last_failure && el("small.refused", `Last failure: ${row.last_failure}`),
    ],
    Slots: (row) => meter(row.running, row.slots),
    "Cache tokens": (row) => meter(row.kv_tokens_used, row.kv_tokens),
    Waiting: (row) => row.waiting,
    "": ({ engine, status, launched }) => isAdmin() && [
      (/paused|drain/.test(status) ? ["Resume"] : ["Pause", "Drain"]).map((verb) => action(verb, engine)),
      launched && action("Restart", engine),
    ],
  }, { key: (row) => row.id, empty: "No engine has been published." });
  return { content: [heading("h1", "Engines"), table.node], refresh: async () => table.show(await api.read("engines/list")), seconds: 2 };
}
