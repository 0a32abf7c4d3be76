import { el, heading } from "../lib/dom.js";
import * as fields from "../lib/fields.js";
import { capital, moment, withLocalTimes } from "../lib/format.js";
import { showProblem } from "../lib/notices.js";
import { Table } from "../lib/table.js";
import { api } from "./api.js";
import { Pager } from "../lib/pager.js";

export function audit() {
  const table = new Table("audit", {
    Time: (entry) => el("span.nowrap", moment(entry.time)), Who: (entry) => entry.by, What: (entry) => capital(withLocalTimes(entry.text)),
  }, { key: (entry) => entry.number, empty: "No entries." });
  const pager = new Pager(50, () => refresh().catch(showProblem));

  const search = fields.text("search", "Find", { type: "search", maxLength: 128, placeholder: "A name, or a word" });
  search.input.oninput = () => pager.restartSoon();

  async function refresh() {
    const { limit, offset } = pager;
    const { data, total } = await api.page("audit", { limit, offset, ...search.read() });
    table.show(data.map((entry, at) => ({ ...entry, number: total - offset - at })));
    pager.show(total);
  }

  return { content: [heading("h1", "Audit trail"), el("p.muted", "Entries are kept for 400 days. Find looks at the latest 100,000."), el("div.filters", search.node), table.node, pager.node], refresh, seconds: 30 };
}
