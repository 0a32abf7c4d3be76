"""What the pacer remembers from one step to the next. The time is always passed in."""

from collections import deque
from typing import NamedTuple

from .plan import (
    LONGEST_UNWATCHED_STEP,
    Balance,
    Demand,
    Limits,
    Plan,
    after_step,
    holds_up_newcomers,
    plan_step,
)
from .step_cost import CostFit, Work

BUSY_REPLIES = 32  # that share a step's fixed cost, for the price of a reply's token
# Little is known of what reading costs until a step has read this many tokens, or for this long.
TELLING_TOKENS, TELLING_SECONDS = 128, 0.05


class Step(NamedTuple):
    """A step that vLLM has been given."""

    plan: Plan  # with the work that vLLM really took
    given_at: float
    is_typical: bool  # its time says something about other steps


class Pacer:
    """Plans steps, and learns from how long they took. Steps end in the order they began in."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.fit = CostFit()
        self.turns = 0  # the steps that have read a prompt as heavy work
        self._balance = Balance()  # after the last step that has ended
        self._under_way: deque[Step] = deque()
        self._ended_at = 0.0

    def plan(self, demand: Demand) -> Plan:
        cost, balance, seconds = self.fit.cost, self._balance, 0.0
        for step in self._under_way:
            if seconds := cost.seconds(step.plan.work):
                balance = after_step(balance, cost, step.plan, seconds)
        plan = plan_step(cost, self.limits, demand, balance)
        waits = self.limits.may_rest_replies and holds_up_newcomers(cost, plan, seconds)
        return Plan() if waits else plan

    def begin_step(self, plan: Plan, work: Work, is_typical: bool, now: float) -> None:
        self.turns += plan.work.pairs > plan.chat_work.pairs
        chat_work = work if plan.work == plan.chat_work else plan.chat_work
        self._under_way.append(Step(plan._replace(work=work, chat_work=chat_work), now, is_typical))

    def end_step(self, now: float) -> None:
        plan, given_at, is_typical = self._under_way.popleft()
        if not plan.work.tokens:
            return
        seconds, self._ended_at = now - max(given_at, self._ended_at), now
        if is_typical:
            self.fit.learn(plan.work, seconds)
        self._balance = after_step(self._balance, self.fit.cost, plan, seconds)

    def prices(self) -> dict[str, float]:
        """The fields of Prices in llm-server's policy/costs.py. Empty until they are learnt."""
        cost = self.fit.cost
        reading_seconds = cost.thousand_tokens * self.fit.largest / 1e3
        is_telling = self.fit.largest >= TELLING_TOKENS or reading_seconds >= TELLING_SECONDS
        if not (is_telling and cost.thousand_tokens):
            return {}
        # Prompts are read in long steps, and share the fixed cost of those.
        overhead = 1 / max(1 - (cost.step + cost.experts) / LONGEST_UNWATCHED_STEP, 1 / 2)
        return {
            "read": overhead * cost.thousand_tokens / 1e3,
            "pair": overhead * cost.pairs / 1e7,
            "write": cost.seconds(Work(BUSY_REPLIES)) / BUSY_REPLIES,
            "context": cost.context / 1e5,
        }
