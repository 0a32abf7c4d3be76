import { badge, button, el, heading } from "../lib/dom.js";
import * as fields from "../lib/fields.js";
import { gib, moment, number } from "../lib/format.js";
import { Table } from "../lib/table.js";
import { api, isAdmin, perform } from "./api.js";

const ACTIONS = {
  Pause: "Nothing more starts on it. Waiting requests keep their place.",
  Drain: "It takes no new request, and finishes those that it has. It keeps its GPU memory; Stop frees that.",
  Stop: "It finishes what it has, and its process ends, which frees its GPU memory.",
  Resume: "It takes requests again.",
  Restart: "It finishes what it has, and starts with its present settings. If those fail, the old ones come back.",
};
const TIME_HINT = "Such as 20:00, 2030-01-31 08:00 or 2h, in the host's time zone.";

const message = () => fields.text("message", "Message for members", { maxLength: 500 });
const time = (name, label, empty) => fields.text(name, label, { maxLength: 64, hint: `${TIME_HINT} Empty: ${empty}.` });

const action = (verb, engine) => button(verb, () => perform(`engines/${verb.toLowerCase()}`, { engine }, {
  title: `${verb} the engine ${engine}`, text: ACTIONS[verb], verb, done: `${verb}: ${engine} has been told.`,
  fields: [["Pause", "Drain", "Stop"].includes(verb) && message(), verb === "Stop" && time("until", "Until", "until you resume it")],
}));

function verbsFor({ hold, launched }) {
  const holds = hold ? ["Resume"] : ["Pause", "Drain"];
  return launched && hold !== "stop" ? [...holds, "Stop", "Restart"] : holds;
}

const meter = (used, size, format = number) =>
  size && [el("span.nowrap", `${format(used)} of ${format(size)}`), el("progress", { max: size, value: used, ariaHidden: "true" })];

const lend = ({ gpu, host }) => button("Lend", () => perform("gpus/lend", { gpu, host }, {
  title: `Lend card ${gpu}`, verb: "Lend", done: `Card ${gpu} is lent.`,
  text: "It is free by the time given. Its models move to another card if they fit, or else use their fallback.",
  fields: [time("start", "From", "now"), time("until", "Until", "until you reclaim it"), fields.tick("daily", "Every day"), message()],
}));

const reclaim = ({ gpu, host }) => button("Reclaim", () => perform("gpus/reclaim", { gpu, host }, {
  title: `Reclaim card ${gpu}`, verb: "Reclaim", done: `Card ${gpu} is no longer lent.`,
  text: "This ends all of its loans, also those to come. Its engines start once its memory is free.",
}));

export function engines() {
  const table = new Table("engines", {
    Engine: (row) => [
      row.engine, el("small", row.models.join(", ")), row.swap_group && el("small", `swap group ${row.swap_group}`),
      row.gpus.length > 0 && el("small", `${gib(row.gpu_memory)} of card ${row.gpus.join(" and ")}`),
    ],
    Status: (row) => [
      badge(row.status), row.until && el("small", `until ${moment(row.until)}`), row.message && el("small", row.message),
      row.pending.length > 0 && el("small.warn", `Pending until a restart: ${row.pending.join(", ")}`),
      row.pacer === "failed" && el("small.warn", "Its pacer has failed, so chat is slower beside heavy work. Run llm-server doctor."),
      row.short_of_memory && el("small.warn", `It has less cache than planned. ${row.short_of_memory}`),
      row.last_failure && el("small.refused", row.status === "waiting" ? row.last_failure : `Last failure: ${row.last_failure}`),
    ],
    Slots: (row) => meter(row.running, row.slots),
    "Cache tokens": (row) => meter(row.kv_tokens_used, row.kv_tokens),
    Waiting: (row) => row.waiting,
    "": (row) => isAdmin() && verbsFor(row).map((verb) => action(verb, row.engine)),
  }, { key: (row) => row.id, empty: "No engine has been published." });

  const cards = new Table("gpus", {
    Card: (row) => [`Card ${row.gpu}`, el("small", [row.name, row.host].filter(Boolean).join(" on "))],
    "Memory in use": (row) => (row.free === null ? `unknown, of ${gib(row.memory)}` : meter(Math.max(row.memory - row.free, 0), row.memory, gib)),
    "Held by": (row) => [
      Object.entries(row.engines).map(([name, memory]) => el("div", `${name}, ${gib(memory)}`)),
      row.others.map((other) => el("small", other)),
    ],
    Loans: (row) => [row.lent && badge("lent"), row.loans.map((loan) => el("small", loan.text))],
    "": (row) => isAdmin() && [lend(row), row.loans.length > 0 && reclaim(row)],
  }, { key: (row) => `${row.host} ${row.gpu}`, empty: "No card is known. NVIDIA's driver tells of none, and the config has no “gpus”." });

  async function refresh() {
    const [engineRows, cardRows] = await Promise.all([api.read("engines/list"), api.read("gpus/list")]);
    table.show(engineRows);
    cards.show(cardRows);
  }
  return { content: [heading("h1", "Engines"), table.node, heading("h2", "Cards"), cards.node], refresh, seconds: 2 };
}
