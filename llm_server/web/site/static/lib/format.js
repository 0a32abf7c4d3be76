export const number = (value) => Math.round(value).toLocaleString("en");
export const compact = (value) => value.toLocaleString("en", { notation: "compact", maximumFractionDigits: 1 });
export const gib = (bytes) => `${(bytes / 2 ** 30).toFixed(1)} GiB`;
export const size = (bytes) => (bytes < 1e4 ? count(bytes, "byte") : `${compact(bytes / (bytes < 1e6 ? 1e3 : 1e6))} ${bytes < 1e6 ? "kB" : "MB"}`);
export const money = (amount) => amount.toLocaleString("en", amount < 1 ? { maximumSignificantDigits: 2 } : { minimumFractionDigits: 2, maximumFractionDigits: 2 });
export const keyName = ({ label, ends_with: end }) => label || (end && `…${end}`);
export const words = (name) => name.replaceAll("_", " ");
export const capital = (text) => text[0].toUpperCase() + text.slice(1);
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

// In the reader's own time zone. `time` is ISO text, or seconds since 1970.
export const moment = (time) =>
  time && new Date(typeof time === "number" ? time * 1000 : time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export function duration(seconds) {
  if (seconds < 10) return `${Number(seconds.toFixed(1))} s`;
  const whole = Math.ceil(seconds);
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  if (whole < 86400) return `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min`;
  return `${count(Math.floor(whole / 86400), "day")} ${Math.floor((whole % 86400) / 3600)} h`;
}

// A refusal's advice holds only at the moment that it was given.
export const withoutAdvice = (cause) => withLocalTimes(cause)?.replace(/ Try again in [^.]*\.$/, "");

export const describeLimits = (limits) =>
  Object.entries(limits).map(([name, value]) => (name === "models" ? `models: ${value.join(", ")}` : `${number(value)} ${words(name)}`)).join("; ");

// The lines that a cancel or an expiry left are counted as failed, though they never ran.
export function batchCounts({ status, total, completed, failed }) {
  const wasCut = ["cancelling", "cancelled", "expired"].includes(status);
  return { done: wasCut ? completed : completed + failed, total, failures: failed > 0 && `${number(failed)} ${wasCut ? "not run, or failed" : "failed"}` };
}

// Green would say that all is well.
export function batchStatus({ status, paused, total, failed }) {
  if (paused) return "paused";
  return status === "completed" && failed > 0 ? (failed === total ? "all failed" : "partly failed") : words(status);
}

// As reports/explaining.py words them.
const WAITS = {
  own_limit: "the limit on requests at once", turn: "a turn among the other members", slots: "a free slot", memory: "room in the engine's cache",
  cache: "the conversation's turn to be cached", prompt_lane: "other long prompts to be read", engine: "an engine that was full", loading: "the model to load",
};
export const waitWords = (cause) => WAITS[cause] ?? words(cause);

// From the reply to replacing a leaked key.
export const describeEnded = ({ ended }) => ended?.length > 0 && `This also ended ${ended.join(", ")}.`;

// The server writes its times in UTC.
export const withLocalTimes = (text) => text?.replace(/\d{4}-\d\d-\d\dT[\d:.]+Z/g, moment);

const PLAIN_CAUSES = [
  [/.* is shorter than 1 character.*|.* is a required property/, "fill this in"],
  [/.* is longer than (\d+) characters/, "at most $1 characters"],
  [/.* is less than the minimum of (\d+)/, "at least $1"],
  [/.* is greater than the maximum of (\d+)/, "at most $1"],
  [/.* is not of types? .*"integer".*/, "a whole number, please"],
  [/.* has less than 1 propert.*/, "change at least one"],
];

// An error about a field is written for programs: "CAUSE - 'limits.queued'".
export function plainError(message) {
  const [, cause, field] = /^(.*) - '(?:.*\.)?(\w+)'$/s.exec(message) ?? [];
  if (!cause) return withLocalTimes(message);
  return withLocalTimes(`${capital(words(field))}: ${PLAIN_CAUSES.reduce((text, pair) => text.replace(...pair), cause)}.`);
}
