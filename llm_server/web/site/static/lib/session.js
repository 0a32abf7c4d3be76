// The key lives in this tab's session storage. A sign-out loads the page anew, so nothing outlives it.

import { afterSecrets } from "./dialog.js";
import { byId } from "./dom.js";
import { plainError } from "./format.js";
import { onSubmit, poll, showProblem } from "./notices.js";

const ENDS_SESSION = ["invalid_api_key", "account_suspended", "access_ended"];
const KEY = `key:${location.pathname}`;
const ROTATIONS = ["/member/api/rotate", "/admin/api/keys/rotate"];
const FAREWELL = "farewell";

export const setKey = (key) => sessionStorage.setItem(KEY, key);

export function signOut(reason) {
  sessionStorage.clear();
  if (reason) sessionStorage.setItem(FAREWELL, reason);
  document.body.hidden = true;
  history.replaceState(null, "", location.pathname);
  location.reload();
}

async function refusalIn(response) {
  const { error } = await response.json().catch(() => ({}));
  const retryAfter = Number(response.headers.get("Retry-After"));
  return Object.assign(new Error((error?.message && plainError(error.message)) ?? `The server answered ${response.status}.`), { code: error?.code, status: response.status, retryAfter });
}

export async function send(path, body, { key = sessionStorage.getItem(KEY), signal, headers, method } = {}) {
  const isForm = body instanceof FormData;
  const response = await fetch(path, {
    method: method ?? (body ? "POST" : "GET"),
    body: isForm ? body : body && JSON.stringify(body),
    signal,
    headers: { ...(!isForm && { "Content-Type": "application/json" }), ...(key && { Authorization: `Bearer ${key}` }), ...headers },
  }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server could not be reached.");
  });
  if (response.ok) return response;
  const refusal = await refusalIn(response);
  // While its replacement is on the way, a key's refusal is no news.
  const current = key && key === sessionStorage.getItem(KEY) && !(refusal.status === 401 && ROTATIONS.some(isUnanswered));
  if (current && ENDS_SESSION.includes(refusal.code)) {
    // Replacing a leaked key can end the present one too, and a sign-out would wipe the new key off the screen.
    afterSecrets(() => key === sessionStorage.getItem(KEY) && signOut(refusal.message));
  }
  throw refusal;
}

export const call = async (...request) => (await send(...request)).json();

export const isUnanswered = (path) => sessionStorage.getItem(`attempt:${path}`) !== null;

// For a request that makes a secret. Until it is answered, each try gets the same one.
export async function callOnce(path, body) {
  const name = `attempt:${path}`;
  if (!isUnanswered(path)) sessionStorage.setItem(name, crypto.getRandomValues(new Uint32Array(6)).join("-"));
  try {
    const reply = await call(path, body, { headers: { "Idempotency-Key": sessionStorage.getItem(name) } });
    sessionStorage.removeItem(name);
    return reply;
  } catch (error) {
    if ([401, 409].includes(error.status)) sessionStorage.removeItem(name);
    throw error;
  }
}

// Takes off the quotes and invisible characters that come along from a chat or a document.
export function tidySecret(pasted) {
  const secret = pasted.replace(/\p{Cf}/gu, "").replace(/^[\s\p{Quotation_Mark}`<]+|[\s\p{Quotation_Mark}`>]+$/gu, "").replace(/^Bearer /i, "");
  if (!/^[ -~]+$/.test(secret)) throw new Error("This has characters that no key or invite has. Copy it again.");
  return secret;
}

// `check(key)` fails unless the key may use this page. `open` gets its result, once.
export function startSession(check, open) {
  const enter = (result) => {
    byId("signed-out").remove();
    byId("signed-in").hidden = byId("sign-out").hidden = false;
    open(result);
  };
  const signIn = async (key) => {
    const result = await check(key);
    setKey(key);
    enter(result);
  };
  const form = byId("sign-in");
  onSubmit(form, () => signIn(tidySecret(form.elements.key.value)));
  if (sessionStorage.getItem(FAREWELL)) showProblem(new Error(sessionStorage.getItem(FAREWELL)));
  sessionStorage.removeItem(FAREWELL);
  const stored = sessionStorage.getItem(KEY);
  byId("signed-out").hidden = stored !== null;
  if (stored !== null && !/^[ -~]+$/.test(stored)) signOut();
  else if (stored !== null) {
    const stop = poll(async () => {
      try {
        enter(await check(sessionStorage.getItem(KEY)));
        stop();
      } catch (error) {
        if (![401, 403].includes(error.status)) throw error;
        signOut(error.message);
      }
    }, 3);
  }
  return signIn;
}
