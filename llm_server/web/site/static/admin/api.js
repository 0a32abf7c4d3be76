import { ask } from "../lib/dialog.js";
import { el } from "../lib/dom.js";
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
  csv: async (operation, body) => (await send(`${BASE}/${operation}`, body, { headers: { Accept: "text/csv" } })).blob(),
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
      else say([done, notice].filter(Boolean).join(" "), notice ? "warn" : "good");
      api.onChange().catch(() => null); // its own polling reports an outage
    },
  });
}

export const memberHash = (user) => `#member/${encodeURIComponent(user)}`;
export const memberLink = (user) => (/^\(anonymous-/.test(user) ? user : el("a", { href: memberHash(user) }, user));
export const options = (names) => names.map((name) => [name, name]);
export const tierOptions = () => options(Object.keys(session.tiers));
