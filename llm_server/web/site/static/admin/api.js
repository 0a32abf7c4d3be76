import { ask } from "../lib/dialog.js";
import { download, el } from "../lib/dom.js";
import { withLocalTimes } from "../lib/format.js";
import { say } from "../lib/notices.js";
import { call, callOnce, send } from "../lib/session.js";

const BASE = `${location.pathname.replace(/\/+$/, "")}/api`;

// Who is signed in, and the config's tiers and groups.
export const session = {};
export const readSession = async (key) => (await call(`${BASE}/session`, undefined, { key })).data;
export const isAdmin = () => session.role === "admin";
export const mayModerate = () => session.role !== "viewer";

export const api = {
  page: (operation, body = {}) => call(`${BASE}/${operation}`, body),
  read: async (operation, body) => (await api.page(operation, body)).data,
  async saveCsv(operation, body) {
    const reply = await send(`${BASE}/${operation}`, body, { headers: { Accept: "text/csv" } });
    download(/filename="(.*)"/.exec(reply.headers.get("Content-Disposition"))[1], await reply.blob());
  },
  onChange: null, // refreshes the present view
};

// A dialog for one operation. `fixed` is its subject; `done` is words, or gets the reply.
// With `once`, a second try after a lost reply does not do it twice.
export function perform(operation, fixed, { done, once = false, ...dialog }) {
  ask({
    ...dialog,
    act: async (values) => {
      const reply = await (once ? callOnce : call)(`${BASE}/${operation}`, { ...fixed, ...values });
      const { notice } = reply.data;
      if (typeof done === "function") done(reply);
      else say([done, withLocalTimes(notice)].filter(Boolean).join(" "), notice ? "warn" : "good");
      api.onChange().catch(() => null); // its own polling reports an outage
    },
  });
}

export const memberHash = (user) => `#member/${encodeURIComponent(user)}`;
// A name in brackets stands for an account that is gone, or for many. A front end's people go by ids, so their label comes first.
export function memberLink(user, label) {
  if (user.startsWith("(") && !user.startsWith("(anonymous-")) return user;
  const link = el("a", { href: memberHash(user) }, label || user);
  return label ? el("span", link, el("small.id.name", user)) : link;
}

// Whoever sent what a row is about: the person, if it came through a front end.
export const senderLink = ({ user, person, label, person_label: personLabel }) =>
  (person ? [memberLink(person, label ?? personLabel), el("small", "through ", memberLink(user))] : memberLink(user));

// A visitor without a key is listed under a name that a member could take too. Only the server can tell them apart.
export const readMember = (user) => api.read("users/show", { user }).catch((error) => {
  if (error.status === 404 && user.startsWith("(anonymous-")) {
    error.message = `${user} is a visitor without a key, who has no account to show or ban. The config's “anonymous” sets what visitors may do.`;
  }
  throw error;
});

export const options = (names) => names.map((name) => [name, name]);
export const tierOptions = () => options(Object.keys(session.tiers));
