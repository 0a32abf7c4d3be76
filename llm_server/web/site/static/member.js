import { ask, showSecret } from "./lib/dialog.js";
import { byId, copyButton, el, fill } from "./lib/dom.js";
import { moment, withLocalTimes } from "./lib/format.js";
import { onSubmit, poll, say, showProblem } from "./lib/notices.js";
import { call, callOnce, isUnanswered, setKey, signOut, startSession, tidySecret } from "./lib/session.js";
import { Receipts } from "./lib/receipts.js";
import { daysChart, quotas } from "./lib/usage.js";
import { Batches } from "./member/batches.js";
import { Chat } from "./member/chat.js";
import { Keys, replacePresentKey } from "./member/keys.js";
import { Settings } from "./member/settings.js";

let keyNames = {};
const receipts = new Receipts((page) => call(`/v1/usage/receipts?${new URLSearchParams(page)}`), (id) => keyNames[id]);
const settings = new Settings();
const borrowed = byId("borrowed").querySelector("input");
const batches = new Batches();
const keys = new Keys(refresh);
const chat = new Chat(refreshOnceSettled);

async function readAccount(key) {
  try {
    return await call("/member/api/account", undefined, { key });
  } catch (error) {
    // The reply to "Replace" was lost, so the stored key is the old one.
    if (error.status !== 401 || !isUnanswered("/member/api/rotate")) throw error;
    return readAccount(await replacePresentKey());
  }
}

function show(account) {
  const { key, identity } = account;
  byId("name").textContent = account.user;
  byId("about").textContent = [
    `Tier ${account.tier}`,
    account.group_budget && `group ${account.group_budget.group}`,
    identity && `${identity.name} at ${identity.provider}`,
    !account.signed_in && key.ends_with && `key …${key.ends_with}`,
    !account.signed_in && key.expires && `expires ${moment(key.expires)}`,
  ].filter(Boolean).join(" · ");
  byId("base-url").textContent = account.base_url;
  byId("link").hidden = Boolean(identity) || !account.may_manage || !byId("link").querySelector("button");
  fill(byId("quota"), quotas(account));
  fill(byId("days"), daysChart(account));
  fill(byId("costs"), account.models.filter((model) => model.cost).map((model) => el("p.muted", el("strong", model.id), `: ${model.cost}`)));
  byId("borrowed").hidden = !account.borrowed;
  if (account.borrowed) {
    borrowed.checked = account.borrowed.allow;
    byId("lenders").textContent = account.borrowed.run_by.join(", ");
  }
  keyNames = account.key_names;
  Promise.all([receipts.refresh(), settings.offer(account.models)]).catch(() => null); // the next look reports an outage
  if (account.batches) batches.start();
  keys.show(account);
  chat.offer(account.models);
  return account;
}

async function refresh() {
  return show(await readAccount());
}

// The server learns of a stopped reply a moment after we do. Until then its tokens are reserved.
async function refreshOnceSettled() {
  for (let tries = 0; tries < 8; tries += 1) {
    const { running, waiting } = await refresh();
    if (!running && !waiting) return;
    await new Promise((done) => setTimeout(done, 400));
  }
}

function open(account) {
  byId("receipts").append(receipts.node);
  byId("base-url").after(copyButton(byId("base-url")));
  show(account);
  setTimeout(() => poll(refresh, 10), 10_000);
}

byId("sign-out").addEventListener("click", async () => {
  await call("/member/api/sign-out", {}, { signal: AbortSignal.timeout(3000) }).catch(() => null); // the tab forgets it anyway
  signOut();
});
borrowed.onchange = () => call("/member/api/borrowed", { allow: borrowed.checked }).then(() => say("Saved."), (error) => {
  borrowed.checked = !borrowed.checked;
  showProblem(error);
});
const link = async (provider, query = "") => location.assign((await call(`/member/api/link/${provider}${query}`, {})).url);
for (const node of byId("link").querySelectorAll("button")) {
  node.onclick = () => link(node.value).catch(showProblem);
}

// What a sign-in at a provider has just come to, if anything.
const arrival = byId("providers") ? await call("/member/api/session", {}, { key: null }).catch(() => ({})) : {};
if (arrival.key) {
  sessionStorage.clear();
  setKey(arrival.key);
}
if (arrival.problem) showProblem(new Error(withLocalTimes(arrival.problem)));
if (arrival.question) {
  const { question, verb, provider, is_link: isLink } = arrival;
  const act = () => (isLink ? link(provider, "?confirmed") : location.assign(`/member/sign-in/${provider}?confirmed`));
  ask({ title: "One question first", text: question, verb, danger: true, act });
}

const redeem = byId("redeem");
const signIn = startSession(readAccount, open);
onSubmit(redeem, async () => {
  const { invite, user } = redeem.elements;
  const { key } = await callOnce("/member/api/redeem", { invite: tidySecret(invite.value), user: user.value });
  showSecret("Your new key", key);
  await signIn(key);
});
