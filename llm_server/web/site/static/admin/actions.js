// The dialogs that change a member or a key. Each names its subject, and shows what holds now.

import { showSecret } from "../lib/dialog.js";
import { el } from "../lib/dom.js";
import * as fields from "../lib/fields.js";
import { describeEnded, moment } from "../lib/format.js";
import { showProblem } from "../lib/notices.js";
import { setKey } from "../lib/session.js";
import { api, memberHash, options, perform, readMember, session, tierOptions } from "./api.js";

const ENCODINGS = ["windows-1252", "windows-1250", "windows-1251", "windows-1256", "shift_jis", "gbk", "big5", "euc-kr"];
const ROLES = [["", "Member"], ["viewer", "Viewer: reads these pages"], ["moderator", "Moderator: also bans and invites"], ["admin", "Admin: everything"]];
const keyName = (key) => `${key.label ? `“${key.label}”` : key.id}${key.ends_with && ` (…${key.ends_with})`} of ${key.user}`;
const label = (value = "") => fields.text("label", "Label", { value, maxLength: 200 });
const showKey = ({ data }) => showSecret(`The new key of ${data.user}`, data.key, { notices: [data.notice, describeEnded(data)] });

export const isBanned = ({ status }) => ["banned", "suspended"].includes(status);
export const isPerson = (member) => Boolean(member.front_end);

function frontEnd(present) {
  const choices = [["", "No"], ...tierOptions().map(([tier]) => [tier, `Yes: each person has the limits of ${tier}`])];
  const picker = fields.choice("people_tier", "A front end, such as Open WebUI?", choices, present);
  return { node: picker.node, read: () => ({ ...picker.read(), front_end: picker.input.value !== "" }) };
}

let latestBan;

export async function ban(user) {
  const [asked, view] = [(latestBan = readMember(user).catch(showProblem)), location.hash];
  const member = await asked;
  // A late reply must not put one member's dialog, with their reason, where the next one's is expected.
  if (!member || asked !== latestBan || view !== location.hash) return;
  const isFrontEnd = member.keys.some((key) => key.people_tier && key.status === "active");
  const until = fields.when("until", "Ends", { present: member.until, resend: true });
  const closeInvite = fields.tick("close_invite", "Also revoke their invite code. It is still open, so they could join again.", !member.until);
  // Others may share that code, so a ban that ends leaves it alone unless asked.
  until.input.addEventListener("change", () => (closeInvite.input.checked = until.input.value === "never"));
  const name = member.label ? `${member.label} (${member.user})` : member.user;
  perform("users/ban", { user }, {
    title: `Ban ${name}`, verb: `Ban ${member.label || member.user}`, danger: true, done: `${name} is banned.`,
    text: isFrontEnd
      ? `This is a front end, so everyone behind it is locked out. To ban one person, find them among the members as ${user}/…`
      : `${isPerson(member) ? "The front end's requests for them are refused" : "All their keys stop working"}, and their waiting requests leave the queue.`,
    fields: [
      fields.text("reason", "Reason, which they see", { value: member.reason, maxLength: 500 }),
      until, member.invite_is_open && closeInvite,
    ],
  });
}

export const unban = ({ user, reason, until }) => perform("users/unban", { user }, {
  title: `Lift the ban of ${user}`, verb: "Lift the ban", done: `${user} is no longer banned.`,
  text: `They are banned ${until ? `until ${moment(until)}` : "for good"}${reason ? `: ${reason}` : "."}`,
});

export const changeTier = ({ user, tier, usual_tier: usual, tier_until: present }) => perform("users/tier", { user }, {
  title: `Change the tier of ${user}`, verb: "Change", text: `It is ${tier} now.`, done: `${user} has a new tier.`,
  fields: [fields.choice("tier", "Tier", tierOptions(), tier), fields.when("until", `Back to ${usual}`, { present, resend: true })],
});

export const changeGroup = ({ user, group }) => perform("users/group", { user }, {
  title: `Change the group of ${user}`, verb: "Change", done: "The group is changed.",
  fields: [fields.choice("group", "Group with a shared budget", [["", "None"], ...options(session.groups)], group)],
});

export function boost({ user, boosts, tier_limits: tier }) {
  const present = Object.fromEntries(Object.entries(boosts).map(([name, { value }]) => [name, value]));
  const names = fields.LIMITS.filter((name) => name in tier || name in present);
  perform("users/boost", { user }, {
    title: `Boost ${user}`, verb: "Save", done: `The boosts of ${user} are saved.`,
    text: !names.length && "Their tier has no limit to raise.",
    fields: [
      fields.limits(present, tier, { names, models: false, empty: "Fill in what to raise. Empty a box to end its boost. One that you leave as it is keeps its end." }),
      fields.when("until", "What you have changed ends", { never: null, chosen: "7d" }),
    ],
  });
}

export const rename = ({ user }) => perform("users/rename", { user }, {
  title: `Rename ${user}`, verb: "Rename", text: "Their keys, usage and limits stay.", done: ({ data }) => (location.hash = memberHash(data.user)),
  fields: [fields.text("name", "New name", { value: user, required: true, maxLength: 128 })],
});

export const join = ({ user: person, status }) => perform("users/join", { person }, {
  title: `Join ${person} to a member`, verb: "Join", done: ({ data }) => (location.hash = memberHash(data.user)),
  text: `They then have one quota and one ban, and this person's files and usage become the member's.${isBanned({ status }) ? " This person is banned, so the member will be too." : ""}`,
  fields: [fields.text("user", "The member who is the same person", { required: true, maxLength: 128 })],
});

export const unlink = ({ user, identity }) => perform("users/unlink", { user }, {
  title: `Unlink ${user}`, verb: "Unlink", danger: true, done: `${user} is unlinked.`,
  text: `Their keys will work whatever the provider says, and ${identity} can join as a new member.`,
});

export const part = (member, { user, label: name }) => perform("users/unlink", { user }, {
  title: `Unlink ${name || user} from ${member.user}`, verb: "Unlink", danger: true, done: "They are two accounts again.",
  text: "From now on, this person has a quota of their own. Their earlier files and usage stay the member's.",
});

export const remove = ({ user, status, people }) => perform("users/delete", { user }, {
  title: `Delete ${user}`, verb: `Delete ${user}`, danger: true, done: () => (location.hash = "#members"),
  text: `Their keys, files, batches, kept responses, usage and receipts go too.${people ? ` So do the ${people} people behind them, with all of theirs.` : ""} Totals of groups stay. This cannot be undone.${isBanned({ status }) ? " It also ends their ban." : ""}`,
});

export const addMember = () => perform("keys/create", { only: "new_user" }, {
  title: "New member", verb: "Make member and key", done: showKey, once: true,
  fields: [
    fields.text("user", "Name", { required: true, maxLength: 128 }),
    fields.choice("tier", "Tier", tierOptions(), session.default_tier), fields.when("expires", "Their key expires"),
  ],
});

export const addKey = ({ user, limits }) => perform("keys/create", { user, only: "existing_user" }, {
  title: `New key for ${user}`, verb: "Make key", done: showKey, once: true,
  fields: [label(), fields.when("expires", "Expires"), fields.choice("role", "Role", ROLES), frontEnd(), fields.limits({}, limits)],
});

export const editKey = (key, tier) => perform("keys/update", { key: key.id }, {
  title: `Edit the key ${keyName(key)}`, verb: "Save", done: "The key is saved.",
  fields: [label(key.label), fields.when("expires", "Expires", { present: key.expires }), frontEnd(key.people_tier), fields.limits(key.limits, tier)],
});

export const replaceKey = (key) => api.read("keys/made_with", { key: key.id }).then((made) => askToReplace(key, made), showProblem);

const askToReplace = (key, made) => perform("keys/rotate", { key: key.id }, {
  title: `Replace the key ${keyName(key)}`, verb: "Replace", danger: true, once: true,
  text: `${key.status === "expired" ? "The new one lasts as long as this one did, and" : "It stops working at once. The new one"} has its label, limits and role.`,
  fields: [fields.leaked(made)],
  done: (reply) => {
    if (key.id === session.key) {
      setKey(reply.data.key);
      session.key = reply.data.id;
    }
    showKey(reply);
  },
});

export const revokeKey = (key) => perform("keys/revoke", { key: key.id }, {
  title: `Revoke the key ${keyName(key)}`, verb: "Revoke", danger: true, done: "The key is revoked.",
  text: key.id === session.key ? "You are signed in with it." : "It stops working at once.",
});

const base64Of = (file) => new Promise((resolve, reject) => {
  const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result.split(",").pop()), onerror: reject });
  reader.readAsDataURL(file);
});

export function importMembers() {
  const csv = fields.text("csv", "Or paste it", { tag: "textarea", rows: 6, placeholder: "user,tier,label,expires" });
  const file = fields.text("file", "CSV file", { type: "file", accept: ".csv,.tsv,.txt" });
  const encoding = fields.choice("encoding", "Its encoding", [["", "Unicode (UTF-8 or UTF-16)"], ...options(ENCODINGS)]);
  // The server reads the bytes, so a file gives the same result here as on the command line.
  const readFile = async () => (file.input.files[0] ? { file: await base64Of(file.input.files[0]) } : {});
  const cell = (value) => `"${String(value ?? "").replace(/(^|[;\t\r\n])(?=[\s"]*[=+@-])/g, "$1'").replaceAll('"', '""')}"`;
  const asCsv = (rows) => [["user", "tier", "expires", "key"], ...rows.map(Object.values)].map((row) => row.map(cell).join(",")).join("\n");
  perform("keys/import", {}, {
    title: "Import members", verb: "Import", once: true, text: "Each row gets a new key, unless it brings one in a sha256 or key column.",
    fields: [{ node: file.node, read: readFile }, encoding, { node: csv.node, read: () => (csv.input.value || !file.input.files[0] ? csv.read() : {}) },
      fields.choice("tier", "Tier, for rows that name none", [["", "Unchanged, or the default"], ...tierOptions()]),
      fields.tick("merge", "Rows with the name of a member, or of one another, are that same person")],
    done: ({ data, notices }) => showSecret(`${data.length} imported`, asCsv(data), { file: "keys.csv", notices }),
  });
}
