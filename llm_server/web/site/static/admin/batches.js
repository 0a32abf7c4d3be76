import { badge, button, el, heading } from "../lib/dom.js";
import * as fields from "../lib/fields.js";
import { batchCounts, batchStatus, moment, number, withoutAdvice } from "../lib/format.js";
import { showProblem } from "../lib/notices.js";
import { Pager } from "../lib/pager.js";
import { Table } from "../lib/table.js";
import { api, mayModerate, memberLink, perform } from "./api.js";

const cancel = ({ id, user, label }) => perform("batches/cancel", { batch: id }, {
  title: `Cancel a batch of ${label || user}`, verb: "Cancel the batch", danger: true, text: "They keep what has been answered.", done: "The batch is being cancelled.",
});

function progress(row) {
  const { done, total, failures } = batchCounts(row);
  return total > 0 && [
    `${number(done)} of ${number(total)}`, failures && el("small.refused", failures), row.likely_end && el("small", `likely done ${moment(row.likely_end)}`),
  ];
}

export function batches() {
  const table = new Table("batches", {
    Member: (row) => [memberLink(row.user, row.label), el("small.id", row.id)],
    Made: (row) => moment(row.created),
    Status: (row) => [badge(batchStatus(row)), row.paused && el("small.warn", withoutAdvice(row.paused)), row.resumes && el("small", `until ${moment(row.resumes)}`)],
    Progress: progress,
    "": (row) => mayModerate() && ["validating", "in_progress"].includes(row.status) && button("Cancel", () => cancel(row)),
  }, { key: (row) => row.id, empty: "No batch fits." });
  const filters = [
    fields.text("search", "Find", { type: "search", maxLength: 128, placeholder: "A member, or a batch's id" }), fields.tick("unfinished", "Only unfinished ones"),
  ];
  const pager = new Pager(50, () => refresh().catch(showProblem));
  let latest;

  async function refresh() {
    const asked = (latest = api.page("batches/list", Object.assign({ limit: pager.limit, offset: pager.offset }, ...filters.map((filter) => filter.read()))));
    const { data, total } = await asked;
    if (asked !== latest) return; // they have typed on since
    table.show(data);
    pager.show(total);
  }

  const bar = el("div.filters", { oninput: () => pager.restartSoon(), role: "search" }, filters.map((filter) => filter.node));
  return { content: [heading("h1", "Batches"), bar, table.node, pager.node], refresh, seconds: 3 };
}
