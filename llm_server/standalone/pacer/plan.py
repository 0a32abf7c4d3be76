"""What goes into the next step. Values in, values out.

1. No step is longer than LONGEST_STEP, so that a newcomer soon gets in.
2. Chat's prompts are read first, without any others.
3. Chat's replies earn time: each token earns the interval at which chat is to get its tokens, and
   each step spends what it took. Heavy work gets a *turn*, a whole long step, when that is paid
   for. One large chunk costs far less than many small ones.
4. Between turns, heavy replies go along if the step then still fits in that interval.
5. Heavy work gets HEAVY_SHARE of the time, however many people chat.
6. The idle lane counts as heavy work while there is no other. Else it gets a turn now and then.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .contract import LONGEST_REST
from .prompts import CHAT, HEAVY, IDLE, Prompt
from .step_cost import StepCost, Work, chunk_work

LONGEST_STEP = 0.115  # seconds, while somebody reads a reply: a longer gap shows as a stutter
LONGEST_UNWATCHED_STEP = 0.14  # while nobody does. A newcomer waits for one such step
LONGEST_PAIR = 0.21  # of two steps of the idle lane in a row, which a newcomer may have to wait for
LONGEST_CHAT_STEP = 0.22  # of chat's own prompts, where each cut delays a first token
# A slow card takes longer than those to read even a short question, and short steps waste much of
# it. Its steps may take as long as that question, or two while nobody reads a reply, up to a limit.
SHORT_QUESTION = chunk_work(0, 512)
LONGEST_SLOW_STEP, LONGEST_SLOW_UNWATCHED_STEP = 0.2, 0.45
LONGEST_QUESTION = 8192  # tokens. A longer prompt of chat's, such as an agent's, gets usual steps
# With at most this many chat replies running, a step that reads chat's prompts may take up to twice
# LONGEST_CHAT_STEP. That applies on GPUs where the fixed cost of each step would otherwise be more
# than a twentieth of its time.
FEW_READERS = 2
READING_SPEED = 31  # tokens a second
MOST_CREDIT = 2 * LONGEST_STEP  # with more saved up, chat would stand still for turn after turn
MOST_DEBT = 2.0  # seconds that chat's replies may make up for, after they were held up
BUSY_SECONDS = 60  # the time over which `busy` is a mean
HEAVY_SHARE = 1 / 4
MOST_OWED = 3.0  # seconds. So a burst of chat goes undisturbed for four times this long
IDLE_TURN_SECONDS = (
    LONGEST_REST - MOST_OWED / HEAVY_SHARE
)  # and then it may still wait for a burst of chat


class Limits(NamedTuple):
    """What one vLLM allows."""

    step_tokens: int
    chunk_tokens: int  # of one prompt in a step
    block_tokens: int = 1  # with Mamba layers, chunks end on a block if the step can hold one
    may_rest_replies: bool = True


class Demand(NamedTuple):
    """What could go into the next step. The first two are by priority."""

    replies: Sequence[Work]
    prompts: Sequence[Sequence[Prompt]]  # in order
    chat_speed: float | None = None  # as the operator has set it
    tokens_per_step: float = 1  # of one reply; more with speculative decoding


class Balance(NamedTuple):
    """Who has had how much of the time."""

    credit: float = 0  # seconds by which chat's replies are ahead of their speed
    owed: float = 0  # seconds by which heavy work is behind its share
    busy: float = 0  # the share of recent time in which somebody read a reply
    idle_rest: float = 0  # seconds for which the idle lane has been left out


class Plan(NamedTuple):
    """One step."""

    replies: Sequence[int] = ()  # the priorities whose replies make a token
    chunks: Sequence[tuple[Prompt, int]] = ()  # and the tokens of each
    work: Work = Work()
    chat_work: Work = Work()
    interval: float = 0  # the seconds that it earns; 0 if it has no reply of chat's
    heavy_waits: bool = False  # some heavy work is left for later
    idle_waits: bool = False


def chat_interval(cost: StepCost, demand: Demand, busy: float) -> float:
    """The mean seconds between two steps with chat's replies.

    Slower replies overlap, and so share the fixed cost of their steps. So chat gets READING_SPEED,
    as long as that is from two to three times this cost. Reading a reply's history is never shared,
    so nothing is saved by slowing that down: an agent's reply is nearly as quick as it is alone.
    """
    replies = demand.replies[CHAT]
    alone = cost.seconds(replies)
    if demand.chat_speed:
        return max(demand.tokens_per_step / demand.chat_speed, alone) if alone else 0
    shared = cost.seconds(Work(replies.tokens))
    # Replies overlap only where chat is frequent.
    fastest, slowest = alone + shared, alone + min(1 + 2 * busy, 1.9) * shared
    return min(max(demand.tokens_per_step / READING_SPEED, fastest), slowest)


def longest_step(cost: StepCost, is_watched: bool) -> float:
    question = cost.seconds(SHORT_QUESTION)
    if is_watched:
        return min(max(LONGEST_STEP, question), LONGEST_SLOW_STEP)
    return min(max(LONGEST_UNWATCHED_STEP, 2 * question), LONGEST_SLOW_UNWATCHED_STEP)


def plan_step(cost: StepCost, limits: Limits, demand: Demand, balance: Balance) -> Plan:
    replies, prompts, chat = demand.replies, demand.prompts, demand.replies[CHAT]
    has_heavy, has_idle = (bool(replies[one].tokens or prompts[one]) for one in (HEAVY, IDLE))
    idle_is_due = has_idle and balance.idle_rest > IDLE_TURN_SECONDS
    heavy = HEAVY if has_heavy and not idle_is_due else IDLE
    served: Sequence[int] = (CHAT, heavy) if limits.may_rest_replies else (CHAT, HEAVY, IDLE)
    together = chat
    for priority in served[1:]:
        together = together.plus(replies[priority])
    interval = chat_interval(cost, demand, balance.busy)
    goes_along = cost.seconds(together) <= interval or not limits.may_rest_replies

    is_owed = balance.owed > MOST_OWED and bool(prompts[heavy] or not goes_along)
    seconds = longest_step(cost, is_watched=chat.tokens > 0)
    if is_owed or not prompts[CHAT]:
        chunks, work = _fill(cost, limits, together, prompts[heavy], seconds)
        # A turn that costs more than chat can save, such as a large image's, is paid off later.
        is_paid = min(cost.seconds(work), MOST_CREDIT) <= balance.credit + interval
        if is_owed or is_paid or not chat.tokens:
            left_over = (
                sum(prompt.left for prompt in prompts[heavy]) > work.tokens - together.tokens
            )
            idle_waits = has_idle and heavy != IDLE
            return Plan(served, chunks, work, chat, interval, left_over, idle_waits)

    beside = together if goes_along else chat
    if all(one.done + one.left <= LONGEST_QUESTION for one in prompts[CHAT][:1]):
        seconds = LONGEST_CHAT_STEP
        if chat.tokens <= FEW_READERS:
            seconds = min(max(seconds, 20 * cost.seconds(Work(1))), 2 * seconds)
    chunks, work = _fill(cost, limits, beside, prompts[CHAT], seconds)
    chat_work = chat
    for prompt, tokens in chunks:
        chat_work = chat_work.plus(chunk_work(prompt.done, tokens))
    heavy_waits = bool(prompts[heavy]) or beside != together
    idle_waits = has_idle and (heavy != IDLE or heavy_waits)
    served = served if goes_along else (CHAT,)
    return Plan(served, chunks, work, chat_work, interval, heavy_waits, idle_waits)


def after_step(balance: Balance, cost: StepCost, plan: Plan, seconds: float) -> Balance:
    credit = min(max(balance.credit + plan.interval - seconds, -MOST_DEBT), MOST_CREDIT)
    # A step's fixed cost counts as chat's. A pause counts for nobody.
    seconds = min(seconds, 2 * cost.seconds(plan.work))
    heavy_seconds = 0.0
    if plan.work != plan.chat_work:
        heavy_seconds = max(seconds - cost.seconds(plan.chat_work), 0)
    owed = balance.owed + HEAVY_SHARE * seconds * plan.heavy_waits - heavy_seconds
    is_read = plan.interval > 0
    return Balance(
        credit if is_read else 0,
        min(max(owed, 0), 2 * MOST_OWED),
        balance.busy + (is_read - balance.busy) * min(seconds / BUSY_SECONDS, 1),
        balance.idle_rest + seconds if plan.idle_waits else 0,
    )


def holds_up_newcomers(cost: StepCost, plan: Plan, seconds_under_way: float) -> bool:
    """Whether to plan this step again when the one that is running has ended.

    vLLM plans a step ahead, and cannot take it back. That saves the GPU a few milliseconds, but
    behind two long steps a newcomer would wait twice as long.
    """
    if not plan.chunks or any(p.priority == CHAT and not p.admitted for p, _ in plan.chunks):
        return False
    seconds = cost.seconds(plan.work)
    # Beside a batch's hundreds of replies, planning takes vLLM far longer, so it is worth more.
    is_batch = plan.chunks[0][0].priority == IDLE and not plan.interval
    if is_batch and seconds_under_way + seconds <= LONGEST_PAIR:
        return False
    return min(seconds_under_way, seconds) > LONGEST_STEP / 2


def _fill(
    cost: StepCost, limits: Limits, beside: Work, prompts: Sequence[Prompt], seconds: float
) -> tuple[list[tuple[Prompt, int]], Work]:
    """The chunks that fit in a step of `seconds`, and all its work. The first prompt gets one."""
    chunks: list[tuple[Prompt, int]] = []
    if not prompts:
        return chunks, beside
    # On a very slow engine, or beside very many replies, such a step would read next to nothing.
    floor = max(4 * cost.seconds(Work(1)), 2 * cost.seconds(beside))
    seconds = max(seconds, floor)
    most = min(limits.step_tokens, max(cost.trusted_tokens, 2 * beside.tokens))
    work, has_newcomer = beside, False
    for prompt in prompts:
        wanted = min(prompt.left, limits.chunk_tokens)
        tokens = cost.tokens_within(seconds, work, prompt.done, min(wanted, most - work.tokens))
        if tokens < wanted:
            least = prompt.least
            if work.tokens + max(tokens, least) >= limits.block_tokens:
                least = max(least, limits.block_tokens)
            # vLLM serves admitted prompts first, so this one would take a newcomer's tokens.
            if chunks and (tokens < least or (prompt.admitted and has_newcomer)):
                break
            tokens = min(max(tokens, least), wanted)
        chunks.append((prompt, tokens))
        work = work.plus(chunk_work(prompt.done, tokens))
        has_newcomer = has_newcomer or not prompt.admitted
        if tokens < wanted:
            break
        # A first token is due at this step's end, so other prompts may not make it much longer.
        seconds = min(seconds, max(LONGEST_UNWATCHED_STEP, floor))
    return chunks, work
