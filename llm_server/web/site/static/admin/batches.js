import { badge, button, el, heading } from "../lib/dom.js";
import { batchCounts, moment, number, withoutAdvice, words } from "../lib/format.js";
import { Table } from "../lib/table.js";
import { api, mayModerate, memberLink, perform } from "./api.js";

const cancel = ({ id, user }) => perform("batches/cancel", { batch: id }, {
  title: `Cancel a batch of ${user}`, verb: "Cancel the batch", danger: true, text: "They keep what has been answered.", done: "The batch is being cancelled.",
});

function progress(row) {
  const { done, total, failures } = batchCounts(row);
  return total > 0 && [
    `${number(done)} of ${number(total)}`, failures && el("small.refused", failures), row.likely_end && el("small", `likely done ${moment(row.likely_end)}`),
  ];
}

export function batches() {
  const table = new Table("batches", {
    Member: (row) => [memberLink(row.user), el("small.id", row.id)],
    Made: (row) => moment(row.created),
    Status: (row) => [badge(row.paused ? "paused" : words(row.status)), row.paused && el("small.warn", withoutAdvice(row.paused))],
    Progress: progress,
    "": (row) => mayModerate() && ["validating", "in_progress"].includes(row.status) && button("Cancel", () => cancel(row)),
  }, { key: (row) => row.id, empty: "No batches." });
  return { content: [heading("h1", "Batches"), table.node], refresh: async () => table.show(await api.read("batches/list")), seconds: 3 };
}
