// The parts of a member's usage that their own page and the admin's page both show.

import { barChart } from "./chart.js";
import { el } from "./dom.js";
import { duration, money, number } from "./format.js";

const QUOTAS = {
  tokens_per_day: "Tokens left today",
  tokens_per_week: "Tokens left this week",
  tokens_per_month: "Tokens left this month",
  tokens_per_minute: "Tokens left this minute",
  idle_tokens_per_day: "Tokens left today for batches",
  requests_per_day: "Requests left today",
  requests_per_minute: "Requests left this minute",
  money_per_month: "Money left this month",
  audio_seconds_per_day: "Seconds of speech left today",
};

export function quotaCards(remaining, owner) {
  return Object.keys(QUOTAS).filter((name) => remaining[name]).map((name) => {
    const { limit, remaining: left, resets_in_seconds: reset } = remaining[name];
    const title = owner ? `${owner}: ${QUOTAS[name].toLowerCase()}` : QUOTAS[name];
    const amount = name === "money_per_month" ? money : number;
    return el("div.card", el("p.muted", title), el("p.big", amount(left)), el("progress", { max: limit, value: left, ariaLabel: title }),
      el("p.muted", `of ${amount(limit)}`, left < limit && ` · whole again in ${duration(reset)}`));
  });
}

export function quotas({ remaining, today, batches, group_budget: group, per_model: byModel = {} }) {
  // `remaining` has the tightest of each limit, which may be the group's.
  const isOwn = ([name, { limit }]) => group?.remaining[name]?.limit !== limit;
  const matters = ([name, { limit, remaining: left }]) => name !== "idle_tokens_per_day" || left < limit || (batches && limit > 0);
  const cards = [
    ...quotaCards(Object.fromEntries(Object.entries(remaining).filter(isOwn).filter(matters))),
    ...(group ? quotaCards(group.remaining, group.group) : []),
    ...Object.entries(byModel).flatMap(([model, left]) => quotaCards(left, model)),
  ];
  return cards.length ? cards : el("div.card", el("p.muted", "Tokens used today; no limit"), el("p.big", number(today.charged_tokens)));
}

export function daysChart({ days, today }) {
  const tokens = new Map(days.map((day) => [day.day, day.prompt_tokens + day.completion_tokens]));
  const dates = Array.from({ length: 30 }, (_, at) => new Date(Date.parse(today.day) - (29 - at) * 864e5).toISOString().slice(0, 10));
  return barChart("Tokens a day", dates.map((date) => ({ label: date, value: tokens.get(date) ?? 0 })), { last: "today" });
}

