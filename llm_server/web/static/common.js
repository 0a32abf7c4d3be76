// Text reaches the page only as text nodes, never as HTML. A key lives in this tab's session storage.

export const byId = (id) => document.getElementById(id);
export const number = (value) => value.toLocaleString("en");
const storageName = `key:${location.pathname}`;

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export async function send(path, body, options = {}) {
  const key = sessionStorage.getItem(storageName);
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    signal: options.signal,
    headers: {
      "Content-Type": "application/json",
      Accept: options.accept ?? "application/json",
      ...(key && { Authorization: `Bearer ${key}` }),
    },
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  const error = new Error(reply?.error?.message ?? `The server answered ${response.status}.`);
  if ([401, 403].includes(response.status)) setKey(null);
  throw error;
}

export const call = async (path, body) => (await send(path, body)).json();

export function setKey(key) {
  if (key) return sessionStorage.setItem(storageName, key);
  sessionStorage.removeItem(storageName);
  showSignedIn(false);
}

export function showSignedIn(signedIn) {
  byId("signed-in").hidden = byId("sign-out").hidden = !signedIn;
  byId("signed-out").hidden = signedIn;
}

export function showProblem(error) {
  Object.assign(byId("problem"), { textContent: error.message, hidden: false });
}

// Wraps a handler, so that its failure is shown.
export const guarded = (handler) => async (event) => {
  event?.preventDefault();
  byId("problem").hidden = true;
  try {
    await handler(event);
  } catch (error) {
    if (error.name !== "AbortError") showProblem(error);
  }
};

export function onSubmit(id, handler) {
  const form = byId(id);
  const filled = () => Object.fromEntries([...new FormData(form)].filter(([, value]) => value !== ""));
  form.addEventListener("submit", guarded(() => handler(filled(), form)));
}

export function startSession(refresh) {
  onSubmit("sign-in", async ({ key }, form) => {
    setKey(key.trim());
    await refresh();
    form.reset();
  });
  byId("sign-out").addEventListener("click", () => {
    setKey(null);
    location.reload();
  });
  if (sessionStorage.getItem(storageName)) guarded(refresh)();
}

export function showSecret(title, text) {
  byId("secret-title").textContent = title;
  byId("secret-text").textContent = text;
  byId("secret").hidden = false;
  scrollTo(0, 0);
}

// `columns` maps each heading to a function from a row to its text, number or nodes.
export function fillTable(id, rows, columns, empty) {
  if (!rows.length) return byId(id).replaceChildren(element("p", { className: "muted" }, empty));
  const cell = (value) => {
    const shown = typeof value === "number" ? number(value) : (value ?? "");
    const className = typeof shown === "string" && shown.length > 40 ? "long" : "short";
    return element("td", { className }, ...[shown].flat());
  };
  const head = element("tr", {}, ...Object.keys(columns).map((name) => element("th", {}, name)));
  const body = rows.map((row) => element("tr", {}, ...Object.values(columns).map((read) => cell(read(row)))));
  byId(id).replaceChildren(element("table", {}, element("thead", {}, head), element("tbody", {}, ...body)));
}

for (const button of document.querySelectorAll("[data-copy]")) {
  button.addEventListener("click", async () => {
    const source = byId(button.dataset.copy);
    try {
      await navigator.clipboard.writeText(source.textContent);
      button.textContent = "Copied";
      setTimeout(() => (button.textContent = "Copy"), 1500);
    } catch {
      getSelection().selectAllChildren(source); // without HTTPS there is no clipboard
    }
  });
}
