import {
  byId, call, element, fillTable, guarded, number, onSubmit, send, setKey, showSecret, showSignedIn, startSession,
} from "./common.js";

const LIMITS = {
  tokens_per_day: "Tokens left today",
  tokens_per_minute: "Tokens left this minute",
  requests_per_minute: "Requests left this minute",
};
const conversation = [];
let stopper;

async function refresh() {
  const [usage, models] = await Promise.all([call("/v1/usage"), call("/v1/models")]);
  const expiry = usage.key?.expires ? ` · expires ${usage.key.expires.slice(0, 10)}` : "";
  byId("name").textContent = usage.user;
  byId("about").textContent = `Tier ${usage.tier}${usage.key ? ` · key …${usage.key.ends_with}` : ""}${expiry}`;
  showQuota(usage);
  drawChart(usage);
  showRecent(usage.recent);
  const picker = byId("chat").elements.model;
  const chosen = picker.value;
  picker.replaceChildren(...models.data.map(({ id }) => new Option(id, id, false, id === chosen)));
  showSignedIn(true);
}

function showQuota({ remaining, today }) {
  const card = (title, value, ...rest) =>
    element("div", { className: "card" }, element("p", { className: "muted" }, title),
      element("p", { className: "big" }, number(value)), ...rest);
  const cards = Object.keys(LIMITS).filter((name) => remaining[name]).map((name) => {
    const { limit, remaining: left } = remaining[name];
    return card(LIMITS[name], left, element("progress", { max: limit, value: left }),
      element("p", { className: "muted" }, `of ${number(limit)}`));
  });
  byId("quota").replaceChildren(...(cards.length ? cards : [card("Tokens used today; no limit", today.charged_tokens)]));
}

function drawChart({ days, today }) {
  const svg = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const tokens = new Map(days.map((day) => [day.day, day.prompt_tokens + day.completion_tokens]));
  const peak = Math.max(0, ...tokens.values());
  const dates = Array.from({ length: 30 }, (_, index) =>
    new Date(Date.parse(today.day) - (29 - index) * 864e5).toISOString().slice(0, 10));
  byId("chart").replaceChildren(...dates.map((date, index) => {
    const bar = svg("rect");
    const height = tokens.get(date) ? Math.max(1, (60 * tokens.get(date)) / peak) : 0;
    Object.entries({ x: index * 10 + 1, y: 60 - height, width: 8, height }).forEach((pair) => bar.setAttribute(...pair));
    bar.appendChild(svg("title")).textContent = `${date}: ${number(tokens.get(date) ?? 0)} tokens`;
    return bar;
  }));
  byId("chart-peak").textContent = peak ? `Busiest day: ${number(peak)} tokens` : "Nothing yet";
  byId("chart-first").textContent = dates[0];
}

function showRecent(receipts) {
  fillTable("recent", receipts, {
    Time: (one) => new Date(one.time * 1000).toLocaleString([], { dateStyle: "short", timeStyle: "medium" }),
    Result: (one) => element("span", { className: one.status === 200 ? "up" : "refused" }, one.outcome.replaceAll("_", " ")),
    Model: (one) => one.model,
    Queued: (one) => `${(one.queued_ms / 1000).toFixed(1)} s`,
    Charged: (one) => one.charged_tokens,
    Notes: (one) => one.cause ?? Object.entries(one.changed).map((pair) => pair.join(" ")).join("; "),
  }, "No requests yet.");
}

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const whole = (rest + piece.value).split("\n");
    rest = whole.pop();
    yield* whole;
  }
}

async function streamAnswer(model, messages, answer, bubble) {
  const response = await send("/v1/chat/completions", { model, messages, stream: true }, { signal: stopper.signal });
  for await (const line of lines(response)) {
    if (line.startsWith(": ") && !answer.content) bubble.textContent = `(${line.slice(2)})`;
    if (!line.startsWith("data: {")) continue;
    const chunk = JSON.parse(line.slice(6));
    if (chunk.error) throw new Error(chunk.error.message);
    answer.content += chunk.choices[0]?.delta.content ?? "";
    bubble.textContent = answer.content || "…";
  }
}

function showStreaming(streaming) {
  byId("send").disabled = streaming;
  byId("stop").hidden = !streaming;
}

onSubmit("chat", async ({ model, message }, form) => {
  const question = { role: "user", content: message };
  const answer = { role: "assistant", content: "" };
  const bubbles = [question, answer].map(({ role, content }) => element("p", { className: `turn ${role}` }, content || "…"));
  byId("conversation").append(...bubbles);
  form.elements.message.value = "";
  stopper = new AbortController();
  showStreaming(true);
  try {
    await streamAnswer(model, [...conversation, question], answer, bubbles[1]);
  } finally {
    showStreaming(false);
    if (answer.content) {
      conversation.push(question, answer);
    } else {
      bubbles.forEach((bubble) => bubble.remove());
      form.elements.message.value = message;
    }
    await refresh();
  }
});
byId("stop").addEventListener("click", () => stopper.abort());

async function takeNewKey(reply) {
  const { key } = await reply;
  setKey(key);
  showSecret("Your new key", key);
  await refresh();
}

onSubmit("redeem", (fields) => takeNewKey(call("/member/api/redeem", fields)));
byId("rotate").addEventListener("click", guarded(async () => {
  if (confirm("Your present key stops working at once. Go on?")) await takeNewKey(call("/member/api/rotate", {}));
}));
startSession(refresh);
