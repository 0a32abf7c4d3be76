import { el, heading } from "../lib/dom.js";
import { capital, moment } from "../lib/format.js";
import { showProblem } from "../lib/notices.js";
import { Table } from "../lib/table.js";
import { api } from "./api.js";
import { Pager } from "./pager.js";

export function audit() {
  const table = new Table("audit", {
    Time: (entry) => el("span.nowrap", moment(entry.time)), Who: (entry) => entry.by, What: (entry) => capital(entry.text),
  }, { key: (entry) => entry.number, empty: "Nothing yet." });
  const pager = new Pager(50, () => refresh().catch(showProblem));

  async function refresh() {
    const { limit, offset } = pager;
    const { data, total } = await api.page("audit", { limit, offset });
    table.show(data.map((entry, at) => ({ ...entry, number: total - offset - at })));
    pager.show(total);
  }

  return { content: [heading("h1", "Audit trail"), el("p.muted", "The latest 10,000 entries are kept."), table.node, pager.node], refresh, seconds: 30 };
}
