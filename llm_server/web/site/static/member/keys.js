import { ask, showSecret } from "../lib/dialog.js";
import { badge, button, byId, el } from "../lib/dom.js";
import * as fields from "../lib/fields.js";
import { count, describeEnded, describeLimits, moment, number } from "../lib/format.js";
import { say, showProblem } from "../lib/notices.js";
import { call, callOnce, setKey, signOut } from "../lib/session.js";
import { Table } from "../lib/table.js";

const CAPS = ["tokens_per_day", "tokens_per_week", "tokens_per_month", "requests_per_minute"];
const nameOf = (key) => (key.label ? `“${key.label}”` : `…${key.ends_with}`);

const showReplacement = (reply) => showSecret("Your new key", reply.key, { notices: [describeEnded(reply)] });

let replacing;

// However many ask at once, there is one request, and the new key is shown once.
export function replacePresentKey(values = {}) {
  replacing ??= callOnce("/member/api/rotate", values).then((reply) => {
    setKey(reply.key);
    document.querySelector("dialog")?.close();
    showReplacement(reply);
    return reply.key;
  }).finally(() => (replacing = null));
  return replacing;
}

// The member's own keys.
export class Keys {
  #account;
  #refresh;
  #table = new Table("keys", {
    Key: (key) => [key.label || "(no label)", el("small.id", `…${key.ends_with}`, key.in_use && " · signed in with it")],
    Caps: (key) => describeLimits(key.limits) || "none",
    Spent: ({ spent }) => spent && [`${count(spent.today, "token")} today`, el("small", `${number(spent.last_30_days)} in 30 days`)],
    Expires: (key) => [moment(key.expires) ?? "never", key.status === "expired" && el("small", badge("expired"))],
    "": ({ id, may_replace: mayReplace }) => [
      this.#account.may_manage && button("Edit", () => this.#open(id, this.#edit)),
      mayReplace && button("Replace", () => this.#open(id, this.#replace)),
      this.#account.may_manage && button("Revoke", () => this.#open(id, this.#revoke)),
    ],
  }, { key: (key) => key.id, empty: "You have no key yet. Make one, and give it to your client." });

  constructor(refresh) {
    this.#refresh = refresh;
    byId("key-list").append(this.#table.node);
    byId("new-key").onclick = () => this.#create();
  }

  show(account) {
    this.#account = account;
    this.#table.show(account.keys);
    byId("new-key").hidden = !account.may_manage;
    byId("key-count").textContent = account.may_manage
      ? `Your tier allows ${count(account.max_keys, "key")}. They share your limits.`
      : "This key has caps of its own, so it cannot manage your other keys.";
  }

  // A dialog must say what holds now, and the keys may have been changed elsewhere.
  async #open(id, dialog) {
    try {
      const key = (await this.#refresh()).keys.find((one) => one.id === id);
      if (key) await dialog.call(this, key);
      else say("That key has been revoked or replaced meanwhile.", "warn");
    } catch (error) {
      showProblem(error);
    }
  }

  #caps(present) {
    return fields.limits(present, this.#account.limits, { names: CAPS, models: false });
  }

  // The change is done by now, so a failure to show it must not read as its own.
  #showChange() {
    this.#refresh().catch(() => null);
  }

  #create() {
    ask({
      title: "New key", verb: "Make key",
      fields: [fields.text("label", "What is it for?", { maxLength: 200 }), fields.when("expires", "Expires"), this.#caps({})],
      act: async (values) => {
        const { key, notice } = await callOnce("/member/api/keys/create", values);
        showSecret("Your new key", key, { notices: [notice] });
        this.#showChange();
      },
    });
  }

  #edit(key) {
    ask({
      title: `Edit the key ${nameOf(key)}`, verb: "Save",
      fields: [fields.text("label", "Label", { value: key.label, maxLength: 200 }), !key.in_use && this.#caps(key.limits)],
      act: async (values) => {
        const { notice } = await call("/member/api/keys/update", { key: key.id, ...values });
        say(notice ?? "Saved.", notice ? "warn" : "good");
        this.#showChange();
      },
    });
  }

  async #replace(key) {
    const made = await call(`/member/api/keys/${key.id}/made`);
    ask({
      title: `Replace the key ${nameOf(key)}`, verb: "Replace", danger: true,
      text: `${key.status === "expired" ? "The new one lasts as long as this one did, and" : "It stops working at once. The new one"} has its label and caps.`,
      fields: [fields.leaked(made.data)],
      act: async (values) => {
        if (key.in_use) await replacePresentKey(values);
        else showReplacement(await callOnce("/member/api/keys/rotate", { key: key.id, ...values }));
        this.#showChange();
      },
    });
  }

  async #revoke(key) {
    const made = await call(`/member/api/keys/${key.id}/made`);
    const lastWayIn = key.in_use && !this.#account.identity && !this.#account.keys.some((one) => !one.in_use && one.status === "active" && !Object.keys(one.limits).length);
    ask({
      title: `Revoke the key ${nameOf(key)}`, verb: "Revoke", danger: true,
      text: lastWayIn ? "Without it, only the operator can give you a new one. If it has leaked, replace it instead." : "It stops working at once.",
      fields: [made.data.length > 0 && fields.leaked(made.data)],
      act: async (values) => {
        await call("/member/api/keys/revoke", { key: key.id, ...values });
        if (key.in_use) signOut("You have revoked the key that you were signed in with.");
        else this.#showChange();
      },
    });
  }
}
