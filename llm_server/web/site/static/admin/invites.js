import { showSecret } from "../lib/dialog.js";
import { badge, button, el, heading } from "../lib/dom.js";
import * as fields from "../lib/fields.js";
import { count, moment, withLocalTimes } from "../lib/format.js";
import { showProblem } from "../lib/notices.js";
import { Table } from "../lib/table.js";
import { api, isAdmin, mayModerate, memberLink, options, perform, session, tierOptions } from "./api.js";
import { Pager } from "../lib/pager.js";

const nameOf = (batch) => (batch.label ? `“${batch.label}”` : `of ${moment(batch.created)}`);

function create() {
  const tiers = tierOptions().filter(([tier]) => isAdmin() || session.invite_tiers.includes(tier));
  const page = `${session.public_url ?? location.origin}/member`;
  perform("invites/create", {}, {
    title: "New invites", verb: "Make invites", once: true,
    fields: [
      fields.text("label", "Label", { maxLength: 200, hint: "Who they are for" }),
      fields.integer("count", "Codes", { value: 1, max: 10000 }),
      fields.integer("uses", "People who can use each", { value: 1, hint: "With more than one, a banned member can use it again" }),
      fields.choice("tier", "Tier", tiers, session.default_tier),
      session.groups.length && fields.choice("group", "Group with a shared budget", [["", "None"], ...options(session.groups)]),
      fields.when("expires", "The codes expire", { chosen: "7d" }),
      fields.when("keys_expire", "The members' keys expire (counted from joining)"),
    ],
    done: ({ data }) => showSecret(`${count(data.length, "code")}, to redeem at ${page}`, data.map((invite) => invite.code).join("\n"), { file: "invites.txt" }),
  });
}

const revoke = (batch) => perform("invites/revoke", { invite: batch.batch }, {
  title: `Revoke the invites ${nameOf(batch)}`, verb: "Revoke", danger: true, done: "The invites are revoked.",
  text: `This revokes ${count(batch.codes, "code")}, with which ${batch.open} more could join.`,
  fields: [batch.members.length && fields.tick("with_members", `Also revoke the keys of the ${count(batch.members.length, "member")} who joined`)],
});

export function invites() {
  let batches = [];
  const opened = new Set();
  const joined = ({ batch, members }) => members.length > 3
    ? el("details", { open: opened.has(batch), ontoggle: ({ target }) => opened[target.open ? "add" : "delete"](batch) },
      el("summary", count(members.length, "member")), members.map((user) => el("small", memberLink(user))))
    : members.map((user) => el("div", memberLink(user)));
  const table = new Table("invites", {
    Batch: (batch) => [batch.label || "(no label)", el("small", `${count(batch.codes, "code")} · ${moment(batch.created)}`)],
    Tier: (batch) => [batch.tier, batch.group && el("small", `group ${batch.group}`)],
    Status: (batch) => [badge(batch.status), batch.open > 0 && el("small", `${count(batch.open, "place")} left`)],
    Expires: (batch) => [moment(batch.expires) ?? "never", batch.keys_expire && el("small", `keys: ${withLocalTimes(batch.keys_expire)}`)],
    Joined: joined,
    "": ({ batch }) => mayModerate() && button("Revoke", () => refresh().then(() => revoke(batches.find((one) => one.batch === batch)), showProblem)),
  }, { key: (batch) => batch.batch, empty: "No invites yet." });
  const pager = new Pager(25, () => table.show(pager.slice(batches)));

  async function refresh() {
    batches = await api.read("invites/batches");
    table.show(pager.slice(batches));
  }

  return { content: [heading("h1", "Invites", mayModerate() && button("New invites", create, "plain")), table.node, pager.node], refresh, seconds: 30 };
}
