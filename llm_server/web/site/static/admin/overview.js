import { barChart } from "../lib/chart.js";
import { ask } from "../lib/dialog.js";
import { button, el, fill, heading } from "../lib/dom.js";
import * as fields from "../lib/fields.js";
import { duration, moment, number, withLocalTimes, withoutAdvice, words } from "../lib/format.js";
import { showProblem } from "../lib/notices.js";
import { Table } from "../lib/table.js";
import { quotaCards } from "../lib/usage.js";
import { ban } from "./actions.js";
import { api, mayModerate, memberLink, senderLink } from "./api.js";

const TOP_USERS = 10;
const sum = (rows, name) => rows.reduce((total, row) => total + row[name], 0);
const tokensOf = (row) => row.prompt_tokens + row.completion_tokens;
const banButton = (user) => mayModerate() && !user.startsWith("(") && button("Ban…", () => ban(user));
const tile = (title, value, href) => el("a.card.tile", { href }, el("span.muted", title), el("span.big", value));

function charts({ points, step_seconds: step }) {
  const clock = (time) => new Date(time * 1000).toLocaleTimeString([], { timeStyle: "short" });
  const chart = (title, read, more) => barChart(title, points.map((point) => ({ label: clock(point.time), value: read(point) })), { last: "now", ...more });
  return [
    chart("Requests served a minute", (point) => (60 * point.served) / step),
    chart("Tokens a minute", (point) => (60 * point.tokens) / step),
    chart("Mean wait in the queue", (point) => (point.waits ? point.wait_seconds / point.waits : 0), { format: duration, look: "warn" }),
    chart("Refused or failed a minute", (point) => (60 * (point.refused + point.failed)) / step, { look: "refused" }),
  ];
}

function findRequest() {
  const found = el("div", { id: "found", ariaLive: "polite" });
  const banInstead = (user) => {
    found.closest("dialog").close();
    ban(user);
  };
  const id = fields.text("request", "The request's id, or its reply's", { required: true, placeholder: "chatcmpl-…" });
  ask({
    title: "Find a request", verb: "Find", fields: [id, { node: found, read: () => ({}) }], staysOpen: true,
    act: async (values) => {
      fill(found);
      const { user, person, label, time, changed, retry_at: retry, ...rest } = await api.read("requests/show", values);
      const sender = el("span", senderLink({ user, person, label }));
      const pairs = [["user", sender], ["time", moment(time)], ...Object.entries(rest)].filter(([, value]) => value !== null && value !== undefined);
      fill(found, el("dl", pairs.map(([name, value]) => [el("dt", words(name)), el("dd", value instanceof Node ? value : withLocalTimes(String(value)))])),
        mayModerate() && !user.startsWith("(") && button("Ban…", () => banInstead(person ?? user)));
    },
  });
}

export function overview() {
  const [tiles, drawn, groups] = [el("div.grid.tiles"), el("div.grid.charts", { id: "charts" }), el("div.grid")];
  const hours = fields.choice("hours", "Period", [["1", "Last hour"], ["6", "Last 6 hours"], ["24", "Last 24 hours"]]).input;
  const days = fields.choice("days", "Period", [["1", "Today"], ["7", "Last 7 days"], ["30", "Last 30 days"]], "7").input;
  hours.ariaLabel = days.ariaLabel = "Period";
  const refused = new Table("refused", {
    Member: (row) => memberLink(row.user, row.label), Refused: (row) => row.refused, "Latest cause": (row) => withoutAdvice(row.cause),
    "": ({ user }) => banButton(user),
  }, { key: (row) => row.user, empty: "Nobody was refused." });
  const top = new Table("top", {
    Member: senderLink, Requests: (row) => row.requests, Prompt: (row) => row.prompt_tokens,
    Output: (row) => row.completion_tokens, Counted: (row) => row.charged_tokens,
  }, { key: (row) => JSON.stringify([row.user, row.person]), empty: "No usage yet." });
  const topNote = el("p.muted");

  async function refresh() {
    const [history, engines, queue, budgets] = await Promise.all([
      api.read("overview", { hours: Number(hours.value) }), api.read("engines/list"), api.read("queue/users"), api.read("groups/list"),
    ]);
    const well = engines.filter(({ status }) => ["up", "asleep", "yielding", "lent", "stopped"].includes(status)).length;
    const fresh = el("div",
      tile("Engines well", `${well} of ${engines.length}`, "#engines"), tile("Running", number(sum(queue, "running")), "#queue"),
      tile("Waiting", number(sum(queue, "waiting")), "#queue"), tile("Longest wait", duration(Math.max(0, ...queue.map((row) => row.longest_wait))), "#queue"));
    if (!tiles.contains(document.activeElement)) fill(tiles, [...fresh.children]);
    fill(drawn, charts(history));
    fill(groups, budgets.map(({ group, remaining }) => quotaCards(remaining, group)));
    refused.show(history.refused);
  }

  async function refreshUsage() {
    const usage = await api.read("usage", { days: Number(days.value), by: ["user", "person"] });
    top.show(usage.sort((one, other) => tokensOf(other) - tokensOf(one)).slice(0, TOP_USERS));
    topNote.textContent = usage.length > TOP_USERS ? `The first ${TOP_USERS} of ${number(usage.length)}. The CSV has all.` : "";
  }

  const saveCsv = () => api.saveCsv("usage", { days: Number(days.value), by: ["day", "user", "person", "model"] }).catch(showProblem);
  hours.onchange = () => refresh().catch(showProblem);
  days.onchange = () => refreshUsage().catch(showProblem);
  days.onchange();
  return {
    refresh,
    seconds: 5,
    content: [
      heading("h1", "Overview", button("Find a request", findRequest), hours), tiles, drawn, groups,
      heading("h2", "Most refused, this hour and the last"), refused.node,
      heading("h2", "Top members", days, button("Usage as CSV", saveCsv)), top.node, topNote,
    ],
  };
}
