// The admin's page, which viewers and moderators get at /staff. Each view is a module.

import { api, readSession, session } from "./admin/api.js";
import { audit } from "./admin/audit.js";
import { batches } from "./admin/batches.js";
import { engines } from "./admin/engines.js";
import { history } from "./admin/history.js";
import { invites } from "./admin/invites.js";
import { member } from "./admin/member.js";
import { members } from "./admin/members.js";
import { overview } from "./admin/overview.js";
import { queue } from "./admin/queue.js";
import { usage } from "./admin/usage.js";
import { byId, fill } from "./lib/dom.js";
import { poll } from "./lib/notices.js";
import { signOut, startSession } from "./lib/session.js";

// Each returns {content, refresh, seconds}: its nodes, what fills them, and how often.
const VIEWS = { overview, history, queue, members, member, usage, invites, batches, engines, audit };

let stopPolling;

function showView() {
  const [name, subject] = location.hash.slice(1).split("/");
  const known = Object.hasOwn(VIEWS, name) ? name : "overview";
  const view = VIEWS[known](new URLSearchParams(`name=${subject}`).get("name"));
  for (const link of byId("views").children) {
    link.ariaCurrent = link.hash === `#${known === "member" ? "members" : known}` ? "page" : null;
  }
  document.querySelector("dialog:not(:has(#secret-text))")?.close();
  stopPolling?.();
  fill(byId("view"), view.content);
  api.onChange = view.refresh;
  stopPolling = poll(view.refresh, view.seconds);
}

function open(found) {
  Object.assign(session, found);
  byId("whoami").textContent = `${session.user} · ${session.role}`;
  addEventListener("hashchange", () => {
    showView();
    byId("view").focus();
  });
  showView();
}

byId("sign-out").addEventListener("click", () => signOut());
startSession(readSession, open);
