import { barChart } from "../lib/chart.js";
import { button, download, el, fill, heading } from "../lib/dom.js";
import * as fields from "../lib/fields.js";
import { capital, number } from "../lib/format.js";
import { showProblem } from "../lib/notices.js";
import { Table } from "../lib/table.js";
import { api, options } from "./api.js";

const SHOWN_ROWS = 100;
const DAY = 864e5;

const tokensOf = (row) => row.prompt_tokens + row.completion_tokens;
const dayOf = (time) => new Date(time).toISOString().slice(0, 10);

// Days with no use have no row, but they need their place in the chart.
function chart(rows) {
  if (!rows.length) return null;
  const tokens = new Map(rows.map((row) => [row.day, tokensOf(row)]));
  const [first, last] = [rows[0], rows.at(-1)].map((row) => Date.parse(row.day));
  const days = Array.from({ length: (last - first) / DAY + 1 }, (_, at) => dayOf(first + at * DAY));
  return barChart("Tokens a day (UTC)", days.map((day) => ({ label: day, value: tokens.get(day) ?? 0 })), { last: dayOf(last) });
}

export function usage() {
  const today = new Date();
  const months = Array.from({ length: 13 }, (_, back) => dayOf(Date.UTC(today.getUTCFullYear(), today.getUTCMonth() - back)).slice(0, 7));
  const month = fields.choice("month", "Month", [...options(months), ["", "A range of days…"]]);
  const range = [fields.text("first_day", "From", { type: "date", value: dayOf(today - 29 * DAY) }), fields.text("last_day", "To", { type: "date", value: dayOf(today) })];
  const by = fields.choice("by", "By", options(["group", "tier", "user", "person", "model", "key"]), "user");
  const [drawn, listed, notes] = [el("div", { id: "usage-chart" }), el("div"), el("div")];
  const period = () => Object.assign({}, ...(month.input.value ? [month] : range).map((field) => field.read()));
  let latest;

  async function refresh() {
    for (const field of range) field.node.hidden = Boolean(month.input.value);
    const column = by.input.value;
    const asked = (latest = Promise.all([column, "day"].map((one) => api.page("usage", { ...period(), by: [one] }))));
    const [{ data, notices }, days] = await asked;
    if (asked !== latest) return;
    const table = new Table("usage", {
      [capital(column)]: (row) => row[column] || "(none)", Requests: (row) => row.requests, Prompt: (row) => row.prompt_tokens,
      Output: (row) => row.completion_tokens, Charged: (row) => row.charged_tokens,
      ...(data[0]?.audio_seconds !== undefined && { "Speech, s": (row) => row.audio_seconds }),
    }, { empty: "No usage in this time." });
    fill(drawn, chart(days.data));
    fill(listed, table.show(data.sort((one, other) => tokensOf(other) - tokensOf(one)).slice(0, SHOWN_ROWS)).node);
    fill(notes, notices.map((notice) => el("p.warn", notice)), data.length > SHOWN_ROWS && el("p.muted", `The first ${SHOWN_ROWS} of ${number(data.length)}. The CSV has all.`));
  }

  const saveCsv = () => api.csv("usage", { ...period(), by: [by.input.value] }).then((file) => download(`usage-by-${by.input.value}.csv`, file), showProblem);
  const filters = el("div.filters", { onchange: () => refresh().catch(showProblem) }, [month, ...range, by].map((field) => field.node));
  return { content: [heading("h1", "Usage", button("Save as CSV", saveCsv)), filters, drawn, listed, notes], refresh, seconds: 300 };
}
