// The fields of a dialog. Each is {node, read}, and `read` gives its part of the request.

import { el } from "./dom.js";
import { capital, moment, number, words } from "./format.js";

const SPANS = { "1h": "1 hour", "1d": "1 day", "7d": "7 days", "30d": "30 days", "90d": "90 days", "365d": "1 year" };
export const LIMITS = [
  "requests_per_minute", "requests_per_day", "tokens_per_minute", "tokens_per_day", "tokens_per_week", "tokens_per_month", "idle_tokens_per_day",
  "concurrent", "queued", "max_output_tokens", "max_prompt_tokens", "networks_per_day", "audio_seconds_per_day",
];

const labelled = (label, input, hint) => el("label", label, input, hint && el("small", hint));

export function text(name, label, { hint, tag = "input", ...properties } = {}) {
  const input = el(tag, { name, autocomplete: "off", ...properties });
  return { input, node: labelled(label, input, hint), read: () => ({ [name]: input.value }) };
}

export function integer(name, label, properties) {
  const { input, node } = text(name, label, { type: "number", min: 1, required: true, ...properties });
  return { input, node, read: () => ({ [name]: input.value === "" ? null : Number(input.value) }) };
}

// `options` is pairs of a value and its words. The empty value is left out of the request.
export function choice(name, label, options, chosen, hint) {
  const input = el("select", { name }, options.map(([value, title]) => new Option(title, value, false, value === chosen)));
  return { input, node: labelled(label, input, hint), read: () => ({ [name]: input.value || null }) };
}

export function tick(name, label, checked = false) {
  const input = el("input", { name, type: "checkbox", checked });
  return { input, node: el("label.tick", input, label), read: () => ({ [name]: input.checked }) };
}

// A time in the future. `present` is the one that holds now; `never` is the words for no end, if any.
// Left as it is, it is sent only with `resend`.
export function when(name, label, { never = "Never", present, resend = false, chosen } = {}) {
  const options = [
    ...(present ? [[resend ? present : "", `${moment(present)} (unchanged)`]] : []),
    ...(never ? [["never", never]] : []),
    ...Object.entries(SPANS).map(([value, span]) => [value, `After ${span}`]),
    ["date", "On a date…"],
  ];
  const picker = choice(name, label, options, chosen);
  const date = el("input", { name: `${name}-date`, type: "date", hidden: true, ariaLabel: `${label}: the date` });
  picker.input.onchange = () => (date.hidden = !(date.required = picker.input.value === "date"));
  const read = () => (date.hidden ? picker.read() : { [name]: new Date(`${date.value}T00:00`).toISOString() });
  picker.node.append(date);
  return { input: picker.input, node: picker.node, read };
}

// One box for each limit, with its present value. Only those that were changed are sent, unless `resend`.
export function limits(present, tier, { names = LIMITS, empty = "An empty box leaves the tier's limit.", models = true, resend = false } = {}) {
  const boxes = names.map((name) => integer(name, capital(words(name)), {
    required: false, min: ["queued", "idle_tokens_per_day"].includes(name) ? 0 : 1, value: present[name] ?? "",
    hint: `Tier: ${name in tier ? number(tier[name]) : "no limit"}`,
  }));
  const allowed = models && text("models", "Models", { value: present.models?.join(", ") ?? "", hint: "Names, with commas between" });
  const read = () => {
    const values = Object.assign({}, ...boxes.map((box) => box.read()));
    if (allowed) values.models = allowed.input.value.match(/[^\s,]+/g);
    return { limits: Object.fromEntries(Object.entries(values).filter(([name, value]) => (resend && value !== null) || String(value) !== String(present[name] ?? null))) };
  };
  return { node: el("fieldset", el("legend", "Limits"), el("p.muted", empty), el("div.pairs", boxes.map((box) => box.node), allowed && allowed.node)), read };
}

// Asks whether a key has leaked. `made` is what would then end with it.
export function leaked(made) {
  const box = tick("leaked", "It has leaked: also end all that was made with it");
  const rows = made.map(({ user, what }) => el("li", `${capital(what)}, of ${user}`));
  const ending = rows.length ? [el("p.muted", "That would end:"), el("ul.muted", rows)] : el("p.muted", "Nothing was made with it.");
  const hasSignIn = made.some(({ what }) => what.startsWith("the sign-in"));
  const keep = tick("keep_sign_in", "The key's owner linked that sign-in themselves: keep it");
  return { node: el("div", box.node, ending, hasSignIn && keep.node), read: () => ({ ...box.read(), ...(hasSignIn && keep.read()) }) };
}
