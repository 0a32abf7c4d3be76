// The parts of a member's usage that their own page and the admin's page both show.

import { barChart } from "./chart.js";
import { el } from "./dom.js";
import { duration, moment, number, withoutAdvice, words } from "./format.js";
import { Table } from "./table.js";

const QUOTAS = {
  tokens_per_day: "Tokens left today",
  tokens_per_week: "Tokens left this week",
  tokens_per_month: "Tokens left this month",
  tokens_per_minute: "Tokens left this minute",
  requests_per_minute: "Requests left this minute",
  audio_seconds_per_day: "Seconds of speech left today",
};

export function quotaCards(remaining, owner) {
  return Object.keys(QUOTAS).filter((name) => remaining[name]).map((name) => {
    const { limit, remaining: left, resets_in_seconds: reset } = remaining[name];
    const title = owner ? `${owner}: ${QUOTAS[name].toLowerCase()}` : QUOTAS[name];
    return el("div.card", el("p.muted", title), el("p.big", number(left)), el("progress", { max: limit, value: left, ariaLabel: title }),
      el("p.muted", `of ${number(limit)}`, left < limit && ` · whole again in ${duration(reset)}`));
  });
}

export function quotas({ remaining, today, group_budget: group }) {
  // `remaining` has the tightest of each limit, which may be the group's.
  const own = Object.entries(remaining).filter(([name, { limit }]) => group?.remaining[name]?.limit !== limit);
  const cards = [...quotaCards(Object.fromEntries(own)), ...(group ? quotaCards(group.remaining, group.group) : [])];
  return cards.length ? cards : el("div.card", el("p.muted", "Tokens used today; no limit"), el("p.big", number(today.charged_tokens)));
}

export function daysChart({ days, today }) {
  const tokens = new Map(days.map((day) => [day.day, day.prompt_tokens + day.completion_tokens]));
  const dates = Array.from({ length: 30 }, (_, at) => new Date(Date.parse(today.day) - (29 - at) * 864e5).toISOString().slice(0, 10));
  return barChart("Tokens a day", dates.map((date) => ({ label: date, value: tokens.get(date) ?? 0 })), { last: "today" });
}

const notes = (one) => [
  one.audio_seconds && `${duration(one.audio_seconds)} of speech.`,
  one.person && `For ${one.person}.`,
  withoutAdvice(one.cause),
  one.repeats && `And ${number(one.repeats)} more like it.`,
  one.waited_for && `Waited for: ${words(one.waited_for)}.`,
  Object.entries(one.changed).map((pair) => pair.join(" ")).join("; "),
].filter(Boolean).join(" ");

// `keyOf` gives the key that has an id, if it is known.
export const receiptsTable = (keyOf) => new Table("recent", {
  Time: (one) => [el("span.nowrap", moment(one.time)), el("small.id", one.id)],
  Result: (one) => el(one.status === 200 ? "span.up" : "span.refused", words(one.outcome)),
  Model: (one) => one.model,
  Key: ({ key_id: id }) => keyOf(id)?.label || (keyOf(id)?.ends_with ? `…${keyOf(id).ends_with}` : id && el("small.id", id)),
  Queued: (one) => el("span.nowrap", duration(one.queued_ms / 1000)),
  Charged: (one) => one.charged_tokens,
  Notes: notes,
}, { key: (one) => one.id, empty: "No requests in the last week." });
