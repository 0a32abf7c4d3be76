import { button, el, heading } from "../lib/dom.js";
import { duration, words } from "../lib/format.js";
import { Table } from "../lib/table.js";
import { ban } from "./actions.js";
import { api, mayModerate, memberLink } from "./api.js";

export function queue() {
  // A row keeps its place for as long as this view is open, so nothing moves under the pointer.
  const rows = new Map();
  const table = new Table("queue", {
    Member: (row) => memberLink(row.user),
    Running: (row) => row.running,
    Waiting: (row) => row.waiting,
    "Longest wait": (row) => (row.waiting ? duration(row.longest_wait) : "–"),
    "Waits for": (row) => (row.waits_for ? words(row.waits_for) : "–"),
    Kind: (row) => (row.running + row.waiting ? (row.chat ? "chat" : "other") : "done"),
    "": ({ user }) => mayModerate() && button("Ban…", () => ban(user)),
  }, { key: (row) => row.user, empty: "Nothing is running or waiting." });

  async function refresh() {
    const live = await api.read("queue/users");
    for (const user of rows.keys()) rows.set(user, { user, running: 0, waiting: 0 });
    for (const row of live) rows.set(row.user, row);
    table.show([...rows.values()]);
  }

  function tidy() {
    const live = [...rows.values()].filter((row) => row.running + row.waiting).sort((one, other) => other.waiting - one.waiting);
    rows.clear();
    live.forEach((row) => rows.set(row.user, row));
    table.show(live);
  }

  const note = el("p.muted", "Rows keep their place, and newcomers are added at the end.");
  return { content: [heading("h1", "Queue", button("Sort, and drop those who are done", tidy)), note, table.node], refresh, seconds: 2 };
}
