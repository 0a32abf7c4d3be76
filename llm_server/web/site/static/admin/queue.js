import { button, el, heading } from "../lib/dom.js";
import { duration, waitWords } from "../lib/format.js";
import { Table } from "../lib/table.js";
import { ban } from "./actions.js";
import { api, mayModerate, senderLink } from "./api.js";

const keyOf = ({ user, person }) => JSON.stringify([user, person]);

export function queue() {
  // A row keeps its place for as long as this view is open, so nothing moves under the pointer.
  const rows = new Map();
  const table = new Table("queue", {
    Member: senderLink,
    Running: (row) => row.running,
    Waiting: (row) => row.waiting,
    "Longest wait": (row) => (row.waiting ? duration(row.longest_wait) : "–"),
    "Waits for": (row) => (row.waits_for ? waitWords(row.waits_for) : "–"),
    Kind: (row) => (row.running + row.waiting ? (row.chat ? "chat" : "other") : "done"),
    "": ({ user, person }) => mayModerate() && button("Ban…", () => ban(person ?? user)),
  }, { key: keyOf, empty: "Nothing is running or waiting." });

  async function refresh() {
    const live = await api.read("queue/users");
    for (const [key, row] of rows) rows.set(key, { ...row, running: 0, waiting: 0, waits_for: null });
    for (const row of live) rows.set(keyOf(row), row);
    table.show([...rows.values()]);
  }

  function tidy() {
    const live = [...rows.values()].filter((row) => row.running + row.waiting).sort((one, other) => other.waiting - one.waiting);
    rows.clear();
    live.forEach((row) => rows.set(keyOf(row), row));
    table.show(live);
  }

  const note = el("p.muted", "Rows keep their place, and newcomers are added at the end.");
  return { content: [heading("h1", "Queue", button("Sort, and drop those who are done", tidy)), note, table.node], refresh, seconds: 2 };
}
