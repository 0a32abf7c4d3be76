import { barChart } from "../lib/chart.js";
import { el, facts, fill, heading } from "../lib/dom.js";
import * as fields from "../lib/fields.js";
import { capital, compact, duration, moment, number, waitWords, words } from "../lib/format.js";
import { showProblem } from "../lib/notices.js";
import { Table } from "../lib/table.js";
import { api, memberLink } from "./api.js";

const HOUR = 36e5;
const sum = (counts) => Object.values(counts).reduce((total, one) => total + one, 0);
const percent = (share) => `${Math.round(100 * share)}%`;
const partOfPrompts = (tokens, row) => (row.prompt_tokens ? tokens / row.prompt_tokens : 0);

// Each is a title, what to read from an hour's row, and how to draw it.
const CHARTS = [
  ["Seconds to the first token, for the slowest 5%", (row) => row.first_token_p95_seconds ?? 0, { format: duration, look: "warn" }],
  ["Tokens a second, usually", (row) => row.tokens_per_second ?? 0],
  ["Time spent waiting", (row) => sum(row.wait_seconds), { format: duration, look: "warn" }],
  ["GPU time", (row) => sum(row.gpu_seconds), { format: duration }],
  ["Prompts found in the cache", (row) => partOfPrompts(row.cached_on_gpu_tokens + row.cached_in_ram_tokens, row), { format: percent }],
  ["Tokens that were read again", (row) => row.reread_tokens, { look: "warn" }],
  ["Requests", (row) => row.requests + row.idle_requests],
  ["Refused or failed", (row) => sum(row.refusals), { look: "refused" }],
];

const listed = (counts, name, format) => Object.entries(counts).map(([key, value]) => el("div", `${capital(name(key))}: ${format(value)}`));

function details(row) {
  if (!row) return el("p.card.muted", "Nothing happened in this hour.");
  const users = new Table("heaviest", {
    Member: (one) => memberLink(one.user, one.label), "GPU time": (one) => duration(one.gpu_seconds), Requests: (one) => one.requests,
  }, { empty: "Nobody was served." });
  return [
    el("div.card", el("p", row.summary), facts({
      "First token": row.first_token_seconds && `${duration(row.first_token_seconds)} usually, and ${duration(row.first_token_p95_seconds)} for the slowest 5%`,
      "Waited for": sum(row.wait_seconds) > 0 && listed(row.wait_seconds, waitWords, duration),
      "GPU time": sum(row.gpu_seconds) > 0 && listed(row.gpu_seconds, (kind) => `${kind} work`, duration),
      "Prompt tokens": `${compact(row.prompt_tokens)}: ${compact(row.cached_on_gpu_tokens)} found on the GPU, ${compact(row.cached_in_ram_tokens)} in RAM, ${compact(row.reread_tokens)} read again`,
      "Refused or failed": sum(row.refusals) > 0 && listed(row.refusals, words, number),
    })),
    users.show(row.users).node,
  ];
}

export function history() {
  const days = fields.choice("days", "Period", [["1", "Last day"], ["2", "Last 2 days"], ["7", "Last 7 days"], ["30", "Last 30 days"], ["90", "Last 90 days"]], "2");
  const [model, hour] = [fields.choice("model", "Model", []), fields.choice("hour", "Hour; or click on a chart", [])];
  const [advice, drawn, picked] = [el("div", { id: "capacity" }), el("div.grid.charts", { id: "history" }), el("div", { id: "hour" })];
  let [rows, latest] = [[], null];

  function offer({ input }, options) {
    const chosen = input.selectedOptions[0]?.value;
    fill(input, options.map(([value, title]) => new Option(title, value, false, value === chosen)));
  }

  function draw() {
    const own = new Map(rows.filter((row) => row.model === model.input.value).map((row) => [Date.parse(row.time), row]));
    const now = Math.max(Math.floor(Date.now() / HOUR) * HOUR, ...own.keys());
    const hours = Array.from({ length: 24 * days.input.value }, (_, at) => now - (24 * days.input.value - 1 - at) * HOUR);
    offer(hour, hours.toReversed().map((time) => [String(time), moment(time / 1000)]));
    const onPick = (at) => {
      hour.input.value = hours[at];
      draw();
      picked.scrollIntoView({ block: "nearest" });
    };
    const options = { last: "now", onPick, picked: hours.indexOf(Number(hour.input.value)) };
    fill(drawn, CHARTS.map(([title, read, look]) =>
      barChart(title, hours.map((time) => ({ label: moment(time / 1000), value: own.has(time) ? read(own.get(time)) : 0 })), { ...options, ...look })));
    fill(picked, heading("h2", `The hour from ${moment(hour.input.value / 1000)}`), details(own.get(Number(hour.input.value))));
  }

  async function refresh() {
    const period = { days: Number(days.input.value) };
    const asked = (latest = Promise.all([api.read("history", period), api.read("capacity", period)]));
    const [found, findings] = await asked;
    if (asked !== latest) return;
    rows = found;
    const busiest = rows.toSorted((one, other) => sum(other.gpu_seconds) - sum(one.gpu_seconds)).map((row) => row.model);
    offer(model, [...new Set(busiest)].map((name) => [name, name || "(no known model)"]));
    fill(advice, findings.map(({ text, short }) => el(short ? "p.card.accent" : "p.card.muted", text)));
    draw();
  }

  days.input.onchange = () => refresh().catch(showProblem);
  model.input.onchange = hour.input.onchange = draw;
  return { content: [heading("h1", "History"), advice, el("div.filters", days.node, model.node, hour.node), drawn, picked], refresh, seconds: 60 };
}
