"""The order in which prompts are read, and who makes room for whom."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from .step_cost import StepCost, chunk_work

CHAT, HEAVY, IDLE = range(3)  # a request's `priority`

SHORTEST_CHUNK = 16  # tokens
# Prompts go quickest first. Of heavy work's turns, one in this many goes to its oldest prompt. So
# an agent's short turn never waits for the end of a document, and that still gets its share.
TURNS_FOR_OLDEST = 3
# A prompt of chat's that is still unread after this long also gets those turns.
LONGEST_CHAT_WAIT = 30
OVERDUE_SECONDS = 10  # a prompt that could not be read for this long gets special help
LONGEST_RETRY_SECONDS = 0.5
# vLLM looks for a prompt in RAM only when it is offered. Until then, this much of it counts as new.
NEW_BESIDE_RAM = 2048


@dataclass(slots=True)
class Prompt:
    """A request whose prompt is not yet read. After a preemption, that includes its reply."""

    name: str
    priority: int
    arrived: float
    adapter: int = 0  # the id of its LoRA adapter
    done: int = 0  # tokens that are read, or in the cache
    left: int = 0
    least: int = SHORTEST_CHUNK  # the shortest next chunk that vLLM can read, such as a whole image
    admitted: bool = False  # it has its place in the cache
    seconds: float = 0  # to read what is left, which takes longer deep in a prompt
    refused_since: float | None = None  # vLLM was offered it, and read nothing of it
    retry_at: float = 0
    lacks_room: bool = False  # vLLM probably refused it for lack of cache space or of a slot
    may_be_in_ram: bool = False
    is_loaded: bool = False  # from RAM. It holds cache space, though it is not admitted yet


class Holder(NamedTuple):
    """A request that has a place in the cache."""

    name: str
    priority: int
    arrived: float
    tokens: int


def seconds_to_read(prompt: Prompt, cost: StepCost) -> float:
    new = min(prompt.left, NEW_BESIDE_RAM) if prompt.may_be_in_ram else prompt.left
    return cost.seconds(chunk_work(prompt.done + prompt.left - new, new))


def retry_at(refused_since: float, now: float) -> float:
    """When to offer vLLM a prompt again after it read none of it.

    The pause starts short, since the cause may be brief, such as a grammar being compiled. It then
    grows, because each try takes a turn from other prompts.
    """
    return now + min(now - refused_since, LONGEST_RETRY_SECONDS)


def readable(
    prompts: Collection[Prompt],
    adapters: Collection[int],
    most_adapters: int,
    step_tokens: int,
    now: float,
    turns: int = 0,
) -> list[list[Prompt]]:
    """For each priority, the first prompts that may be read now: enough to fill a step.

    `adapters` are those of the admitted requests. vLLM holds only `most_adapters` at a time.
    `turns` counts the steps that have read heavy work's prompts.
    """
    waiting: list[list[Prompt]] = [[], [], []]
    if not prompts:
        return waiting
    for prompt in sorted(prompts, key=attrgetter("seconds")):
        waiting[prompt.priority].append(prompt)
    late = [prompt for prompt in waiting[CHAT] if now - prompt.arrived > LONGEST_CHAT_WAIT]
    for in_order, more in ((waiting[HEAVY], late), (waiting[IDLE], [])):
        oldest = min([*more, *in_order], key=attrgetter("arrived"), default=None)
        if oldest and (turns % TURNS_FOR_OLDEST == 0 or oldest.lacks_room or not in_order):
            in_order[:] = [oldest, *(prompt for prompt in in_order if prompt is not oldest)]

    chosen: list[list[Prompt]] = [[], [], []]
    in_use, room_is_saved, adapters_are_saved = set(adapters), False, False
    for priority, in_order in enumerate(waiting):
        tokens = 0
        for prompt in in_order:
            if tokens > step_tokens:
                break
            if not prompt.admitted:
                if room_is_saved and not prompt.is_loaded:
                    continue
                if prompt.adapter and adapters_are_saved:
                    continue
                room_is_saved = room_is_saved or prompt.lacks_room
                if prompt.adapter and prompt.adapter not in in_use:
                    if len(in_use) >= most_adapters:
                        # Else the adapters in use could stay in use for ever.
                        adapters_are_saved = now - prompt.arrived > OVERDUE_SECONDS
                        continue
                    in_use.add(prompt.adapter)
            if prompt.retry_at <= now:
                chosen[priority].append(prompt)
                tokens += prompt.left
    return chosen


def to_preempt(prompt: Prompt, holders: Sequence[Holder], free_tokens: int) -> list[str]:
    """Who gives up their place to a prompt that lacks room: the lowest priority, newest first.

    It is nobody if all of them together would not make enough room. They lose little: their tokens
    stay cached until the room is really used, and they go on as soon as they fit again.
    """
    lower = [holder for holder in holders if holder.priority > prompt.priority]
    names, missing = [], prompt.left - free_tokens
    for holder in sorted(lower, key=attrgetter("priority", "arrived"), reverse=True):
        names.append(holder.name)
        missing -= holder.tokens
        if missing <= 0:
            return names
    return []
