import { badge, button, el, facts, fill, heading } from "../lib/dom.js";
import { describeLimits, moment, number, withoutAdvice, words } from "../lib/format.js";
import { showProblem } from "../lib/notices.js";
import { Receipts } from "../lib/receipts.js";
import { Table } from "../lib/table.js";
import { daysChart, quotas } from "../lib/usage.js";
import * as actions from "./actions.js";
import { api, isAdmin, mayModerate, memberLink, readMember } from "./api.js";

function about(member) {
  const boosts = Object.entries(member.boosts).map(([name, { value, until }]) => `${number(value)} ${words(name)}, until ${moment(until)}`);
  return facts({
    Status: [badge(member.status), member.until && ` until ${moment(member.until)}`, member.reason && ` ${member.reason}`],
    Tier: member.tier_until ? `${member.tier} until ${moment(member.tier_until)}, then ${member.usual_tier}` : member.tier,
    Boosts: boosts.join("; "),
    "Known as": member.label,
    Formerly: member.former_names.join(", "),
    Behind: member.front_end && memberLink(member.front_end),
    "Also is": member.joined.length > 0 && member.joined.map((person) =>
      el("div", person.label || person.user, person.label && el("small.id", person.user), isAdmin() && button("Unlink", () => actions.part(member, person)))),
    Group: member.group,
    "Signs in as": member.identity && `${member.identity} (${member.subject})`,
    Access: member.identity && (member.access_until === "ended" ? "ended: they left the group" : `confirmed ${moment(member.confirmed)}`),
    Joined: `${moment(member.created)}${member.invite ? `, with the invite ${member.invite_label || member.invite}` : ""}`,
    Now: `${member.running} running, ${member.waiting} waiting`,
  });
}

export function member(user) {
  let found;
  const on = (action) => () => action(found);
  const onKey = (id, action) => () => refresh().then(() => action(found.keys.find((key) => key.id === id), found.limits), showProblem);
  const [tools, profile, summary, quota, days] = [el("div.tools"), el("div.card", { id: "profile" }), el("div.card"), el("div.grid"), el("div")];
  const receipts = new Receipts((page) => api.page("users/receipts", { user, ...page }), (id) => found.keys.find((key) => key.id === id));
  const keys = new Table("keys", {
    Key: (key) => [key.label || "(no label)", el("small.id", key.id, key.ends_with && ` · …${key.ends_with}`)],
    Status: (key) => [badge(key.status), key.role && el("small", key.role), key.people_tier && el("small", `front end for ${key.people_tier}`)],
    Made: (key) => moment(key.created),
    Expires: (key) => moment(key.expires) ?? "never",
    Limits: (key) => describeLimits(key.limits) || "the tier's",
    "": ({ id, status, in_config: inConfig }) => isAdmin() && status !== "revoked" && [
      button("Edit", onKey(id, actions.editKey)), !inConfig && button("Replace", onKey(id, actions.replaceKey)), button("Revoke", onKey(id, actions.revokeKey)),
    ],
  }, { key: (key) => key.id, empty: "No keys." });
  const title = el("h1", user);
  const keysPart = el("div", heading("h2", "Keys", isAdmin() && button("New key", on(actions.addKey))), keys.node);
  const body = el("div", { hidden: true },
    el("div.grid", profile, summary), quota, keysPart,
    heading("h2", "Usage"), days, heading("h2", "Requests"), receipts.node);

  function showTools() {
    const wanted = el("div",
      isAdmin() && [button("Tier", on(actions.changeTier)), button("Boost", on(actions.boost)), button("Group", on(actions.changeGroup))],
      isAdmin() && (actions.isPerson(found) ? button("Join", on(actions.join)) : button("Rename", on(actions.rename))),
      isAdmin() && found.identity && button("Unlink", on(actions.unlink)),
      mayModerate() && (!actions.isBanned(found) ? button("Ban", () => actions.ban(found.user)) : button("Unban", on(actions.unban))),
      isAdmin() && button("Delete", on(actions.remove)));
    if (wanted.textContent !== tools.textContent) fill(tools, [...wanted.children]);
  }

  async function refresh() {
    try {
      found = await readMember(user);
    } catch (error) {
      if (![400, 404].includes(error.status)) throw error;
      body.hidden = true;
      fill(tools, el("p.problem", error.message));
      return;
    }
    title.textContent = found.user; // a person who was joined to a member leads to that member, whom the buttons act on
    keysPart.hidden = actions.isPerson(found);
    showTools();
    fill(profile, about(found));
    fill(summary, el("h3", "How it has been for them"), found.summary.map((line) => el("p", withoutAdvice(line))));
    fill(quota, quotas(found));
    fill(days, daysChart(found));
    keys.show(found.keys.toSorted((one, other) => (one.status !== "active") - (other.status !== "active")));
    body.hidden = false;
    await receipts.refresh();
  }

  return { content: [el("div.row.heading", title, tools), body], refresh, seconds: 10 };
}
