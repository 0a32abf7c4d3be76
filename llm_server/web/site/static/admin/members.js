import { badge, button, el, heading } from "../lib/dom.js";
import * as fields from "../lib/fields.js";
import { keyName, moment } from "../lib/format.js";
import { showProblem } from "../lib/notices.js";
import { Table } from "../lib/table.js";
import { addMember, importMembers } from "./actions.js";
import { api, isAdmin, memberLink, options, session, tierOptions } from "./api.js";
import { Pager } from "../lib/pager.js";

const ROLES = [...options(["admin", "moderator", "viewer"]), ["front_end", "front end"], ["person", "behind a front end"]];

let lastChosen = {}; // so that Back, from a member, finds the list as it was

export function members() {
  const filters = [
    fields.text("search", "Find", { type: "search", maxLength: 128, placeholder: "Name or address" }),
    fields.choice("tier", "Tier", [["", "Any"], ...tierOptions()]),
    session.groups.length && fields.choice("group", "Group", [["", "Any"], ...options(session.groups)]),
    fields.choice("status", "Status", [["", "Any"], ...options(["active", "banned", "left", "unconfirmed"])]),
    fields.choice("role", "Role", [["", "Any"], ...ROLES]),
  ].filter(Boolean);
  for (const { input } of filters) input.value = lastChosen[input.name] ?? "";
  const table = new Table("users", {
    Member: (row) => [memberLink(row.user), el("small", row.identity ?? row.label)],
    Tier: (row) => [row.tier, row.tier_until && el("small", `until ${moment(row.tier_until)}`)],
    Group: (row) => row.group, Keys: (row) => row.keys, Joined: (row) => moment(row.created), Status: (row) => badge(row.status),
  }, { key: (row) => row.user, empty: "No member fits." });
  const shared = new Table("shared", {
    Member: (row) => memberLink(row.user), Key: (row) => [keyName(row), el("small.id", row.id)], "Networks in a day": (row) => row.networks_in_a_day,
  }, { empty: "No key was used from 3 or more networks in one day this week." });
  const pager = new Pager(25, () => refresh().catch(showProblem));
  pager.offset = lastChosen.offset ?? 0;
  let latest;

  async function refresh() {
    const chosen = Object.assign({ limit: pager.limit, offset: pager.offset }, ...filters.map((filter) => filter.read()));
    lastChosen = chosen;
    const asked = (latest = api.page("users/list", chosen));
    const { data, total } = await asked;
    if (asked !== latest) return; // they have typed on since
    table.show(data);
    pager.show(total);
  }

  const sharing = el("details", el("summary", "Keys that may be shared"), shared.node);
  sharing.ontoggle = () => sharing.open && api.read("keys/shared").then((rows) => shared.show(rows), showProblem);
  return {
    refresh,
    seconds: 30,
    content: [
      heading("h1", "Members", isAdmin() && [button("Import", importMembers), button("New member", addMember, "plain")]),
      el("div.filters", { oninput: () => pager.restartSoon(), role: "search" }, filters.map((filter) => filter.node)), table.node, pager.node, sharing,
    ],
  };
}
