import { barChart } from "../lib/chart.js";
import { button, el, fill, heading } from "../lib/dom.js";
import * as fields from "../lib/fields.js";
import { capital, money, number } from "../lib/format.js";
import { showProblem } from "../lib/notices.js";
import { Table } from "../lib/table.js";
import { api, memberLink, options } from "./api.js";

const SHOWN_ROWS = 100;
const DAY = 864e5;

const tokensOf = (row) => row.prompt_tokens + row.completion_tokens;
const dayOf = (time) => new Date(time).toISOString().slice(0, 10);

// The times of a period's first and last day.
function endsOf({ month, first_day: first, last_day: last }) {
  if (!month) return [first, last].map(Date.parse);
  const start = new Date(month);
  return [start.getTime(), Date.UTC(start.getUTCFullYear(), start.getUTCMonth() + 1, 0)];
}

// Days with no use have no row, but they need their place in the chart. A long or open period is cut to its use.
function chart(rows, period) {
  if (!rows.length) return null;
  const tokens = new Map(rows.map((row) => [row.day, tokensOf(row)]));
  const ends = endsOf(period);
  const [first, last] = ends[1] - ends[0] <= 366 * DAY ? ends : [rows[0], rows.at(-1)].map((row) => Date.parse(row.day));
  const days = Array.from({ length: (last - first) / DAY + 1 }, (_, at) => dayOf(first + at * DAY));
  return barChart("Tokens a day (UTC)", days.map((day) => ({ label: day, value: tokens.get(day) ?? 0 })), { last: dayOf(last) });
}

// A key is known by its owner.
const columnsFor = (column) => (column === "key" ? ["key", "user"] : [column]);

function nameIn(row, column) {
  if (!row[column]) return column === "person" ? "(not through a front end)" : "(none)";
  if (column === "key") return [row.key_label || "the member's page, or no key", el("small", "of ", memberLink(row.user))];
  return ["user", "person"].includes(column) ? memberLink(row[column], row.person_label) : row[column];
}

let lastChosen = {}; // so that Back, from a member, finds the report as it was

export function usage() {
  const today = new Date();
  const months = Array.from({ length: 13 }, (_, back) => dayOf(Date.UTC(today.getUTCFullYear(), today.getUTCMonth() - back)).slice(0, 7));
  const month = fields.choice("month", "Month", [...options(months), ["", "A range of days…"]]);
  const range = [fields.text("first_day", "From", { type: "date", value: dayOf(today - 29 * DAY) }), fields.text("last_day", "To", { type: "date", value: dayOf(today) })];
  const by = fields.choice("by", "By", options(["group", "tier", "user", "person", "model", "engine", "key"]), "user");
  const all = [month, ...range, by];
  for (const { input } of all) input.value = lastChosen[input.name] ?? input.value;
  const [drawn, listed, notes] = [el("div", { id: "usage-chart" }), el("div"), el("div")];
  const period = () => Object.assign({}, ...(month.input.value ? [month] : range).map((field) => field.read()));
  let latest;

  async function refresh() {
    for (const field of range) field.node.hidden = Boolean(month.input.value);
    const [column, chosen] = [by.input.value, period()];
    lastChosen = Object.fromEntries(all.map(({ input }) => [input.name, input.value]));
    const asked = (latest = Promise.all([columnsFor(column), ["day"]].map((columns) => api.page("usage", { ...chosen, by: columns }))));
    const replies = await asked.catch((error) => (error.status === 400 ? error : Promise.reject(error)));
    if (asked !== latest) return;
    if (replies instanceof Error) {
      // The figures of the period before would pass for this one's.
      fill(drawn);
      fill(listed);
      fill(notes, el("p.problem", { role: "alert" }, replies.message));
      return;
    }
    const [{ data, notices, period: [first, last] }, days] = replies;
    const table = new Table("usage", {
      [capital(column)]: (row) => nameIn(row, column), Requests: (row) => row.requests, Prompt: (row) => row.prompt_tokens,
      Output: (row) => row.completion_tokens, Counted: (row) => row.charged_tokens,
      ...(data[0]?.money !== undefined && { Money: (row) => money(row.money) }),
      ...(data[0]?.audio_seconds !== undefined && { "Speech, s": (row) => row.audio_seconds }),
    }, { empty: "No usage in this time." });
    fill(drawn, chart(days.data, chosen));
    fill(listed, table.show(data.sort((one, other) => tokensOf(other) - tokensOf(one)).slice(0, SHOWN_ROWS)).node);
    fill(notes, el("p.muted", `From ${first} to ${last}, in UTC.`), notices.map((notice) => el("p.warn", notice)), data.length > SHOWN_ROWS && el("p.muted", `The first ${SHOWN_ROWS} of ${number(data.length)}. The CSV has all.`));
  }

  const saveCsv = () => api.saveCsv("usage", { ...period(), by: columnsFor(by.input.value) }).catch(showProblem);
  const filters = el("div.filters", { onchange: () => refresh().catch(showProblem) }, all.map((field) => field.node));
  return { content: [heading("h1", "Usage", button("Save as CSV", saveCsv)), filters, drawn, listed, notes], refresh, seconds: 300 };
}
