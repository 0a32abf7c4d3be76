import { button, copyButton, download, el } from "./dom.js";
import { onSubmit } from "./notices.js";

function open(title, content) {
  const dialog = el("dialog", { ariaLabel: title, onclose: () => dialog.remove() }, el("h2", title), content);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

// Runs `task` once no secret is on the screen, and no form is waiting for a reply that may hold one.
export function afterSecrets(task) {
  if (document.querySelector("#secret-text, dialog form[aria-busy=true]")) setTimeout(afterSecrets, 200, task);
  else task();
}

// A form in a dialog. `act` gets the fields' values; if it fails, the dialog stays and says why.
// It also gets a signal, which aborts when the dialog closes.
export function ask({ title, text, fields = [], verb, danger = false, staysOpen = false, act }) {
  if (document.querySelector("dialog[open]")) return;
  const shown = fields.filter(Boolean);
  const tools = el("div.tools", button(staysOpen ? "Close" : "Cancel", () => dialog.close()), el(danger ? "button.danger" : "button", verb));
  const form = el("form", text && el("p", text), shown.map((field) => field.node), tools);
  const dialog = open(title, form);
  // The second click of a double click lands on whatever has just appeared under the pointer.
  dialog.addEventListener("click", (event) => event.detail > 1 && event.target.matches("button") && event.preventDefault(), true);
  const closed = new AbortController();
  dialog.addEventListener("close", () => closed.abort());
  onSubmit(form, async () => {
    await act(Object.assign({}, ...(await Promise.all(shown.map((field) => field.read())))), closed.signal);
    if (!staysOpen) dialog.close();
  });
}

// Only its own button closes it: what it shows cannot be shown again.
export function showSecret(title, secret, { file, notices = [] } = {}) {
  const source = el("pre", { id: "secret-text", tabIndex: 0 }, secret);
  const done = button("I have saved it", (event) => event.detail > 1 || dialog.remove(), "plain");
  const save = file && button("Download", () => download(file, new Blob([/[^\0-\x7f]/.test(secret) ? "\ufeff" : "", secret]))); // without that mark, Excel misreads accents
  const dialog = open(title, [
    el("p", "Copy it now: it is shown only once."), source, notices.filter(Boolean).map((notice) => el("p.warn", notice)),
    el("div.tools", copyButton(source), save, done),
  ]);
  dialog.closedBy = "none";
  dialog.oncancel = (event) => event.preventDefault();
  // A browser that lacks `closedBy` gives in to a second Esc.
  dialog.onclose = () => dialog.isConnected && dialog.showModal();
}
