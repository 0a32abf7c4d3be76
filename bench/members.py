"""The members of a community, as loads: people who chat, coding agents and scripts.

A load holds no text and no clock, so the simulator and the real-time benchmarks can both play it.
"""

import json
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

# Each is one token in the timed GPU's vocabulary, with the space before it.
WORDS = "river stone cloud table window garden paper light water house green small open write"
TRACE = Path(__file__).parent / "data" / "agent_conversations.jsonl"
TRACE_BLOCK = 64  # tokens
LONGEST_PAUSE, LONGEST_REPLY = 120, 2000  # longer ones in the trace are cut to these
DAY_CONTEXT, DAY_WARM_UP, DAY_SECONDS = 131_072, 600, 900
SUBAGENTS_EVERY = 10  # turns

TIERS = {"chat": (2, 4), "agent": (2, 8), "batch": (1, 16)}  # weight and `concurrent`, as in `init`

Kind = Literal["prose", "digits", "reply"]


class Passage(NamedTuple):
    """A piece of a prompt. Passages with the same seed have the same text."""

    tokens: int
    seed: int = 0
    kind: Kind = "prose"


class Ask(NamedTuple):
    """One request: its prompt, and the tokens of its reply."""

    prompt: Sequence[Passage]
    reply: int


class Together(NamedTuple):
    """Several conversations at one time. The client goes on when all of them have ended."""

    branches: Sequence["Acts"]


Acts = Iterator[Ask | Together | float]  # a number is a pause, in seconds


@dataclass(frozen=True)
class Client:
    """One connection of a member. It does one of its acts after the other, without end."""

    kind: str
    user: str
    tier: str
    acts: Callable[[random.Random], Acts]


def prose(chance: random.Random, tokens: int) -> str:
    return " ".join(chance.choices(WORDS.split(), k=tokens))


def digits(chance: random.Random, tokens: int) -> str:
    return "".join(chance.choices("0123456789", k=tokens))


def _new(chance: random.Random, tokens: int, kind: Kind = "prose") -> Passage:
    return Passage(tokens, chance.getrandbits(30), kind)


def people(count: int = 20, prompt: int = 300, reply: int = 80, pause: float = 12) -> list[Client]:
    def acts(chance: random.Random) -> Acts:
        while True:
            yield chance.expovariate(1 / pause)
            yield Ask([_new(chance, prompt)], reply)

    return [Client("chat", f"chat{number}", "chat", acts) for number in range(count)]


def role_players(count: int = 3) -> list[Client]:
    """Each keeps the last 6,000 tokens of a story, so no two prompts start alike."""

    def acts(chance: random.Random) -> Acts:
        while True:
            yield 5 + chance.expovariate(1 / 15)
            yield Ask([_new(chance, 6000)], 200)

    return [Client("stories", f"player{number}", "chat", acts) for number in range(count)]


def script(
    kind: str,
    prompt: int,
    reply: int,
    text: Kind = "prose",
    tier: str = "batch",
    connections: int = 16,
) -> list[Client]:
    def acts(chance: random.Random) -> Acts:
        while True:
            yield Ask([_new(chance, prompt, text)], reply)

    return [Client(kind, kind, tier, acts)] * connections


def agents(users: int = 4, start: int = 10_000, step: int = 1000, reply: int = 120) -> list[Client]:
    """Two conversations each. One grows to about 26,000 tokens, with a tool run between turns."""

    def acts(number: int, chance: random.Random) -> Acts:
        while True:
            prompt = [_new(chance, start + number % 4 * 3000)]
            while sum(passage.tokens for passage in prompt) < 25_500:
                yield Ask(prompt, reply)
                prompt = [*prompt, Passage(reply, kind="reply"), _new(chance, step)]
                yield 1.0

    return [
        Client("turns", f"agent{number % users}", "agent", partial(acts, number))
        for number in range(2 * users)
    ]


class Turn(NamedTuple):
    """One request of the public trace."""

    pause: float
    blocks: list[int]  # prompts that have a block's number have its text
    reply: int

    def ask(self, seed: int, block: int = TRACE_BLOCK) -> Ask:
        return Ask([Passage(block, seed + number) for number in self.blocks], self.reply)


def _turns(requests: list[dict[str, Any]], most_blocks: int) -> list[Turn]:
    turns = []
    for one in requests:
        runs = one.get("hash_runs", ())
        blocks = [number for low, high in runs for number in range(low, high + 1)]
        if 0 < len(blocks) <= most_blocks:
            pause = float(min(one.get("think_time") or 0, LONGEST_PAUSE))
            turns.append(Turn(pause, blocks, max(1, min(one["out"], LONGEST_REPLY))))
    return turns


@cache
def _traced(most_blocks: int) -> tuple[list[list[Turn]], list[list[Turn]]]:
    """The trace's conversations that have 20 turns of this size or less, and its subagents'."""
    traces = [json.loads(line)["requests"] for line in TRACE.read_text().splitlines()]
    own = [_turns(requests, most_blocks) for requests in traces]
    nested = [one["requests"] for requests in traces for one in requests if "requests" in one]
    return [turns for turns in own if len(turns) >= 20], [
        _turns(one, most_blocks) for one in nested
    ]


def small_traced_agents(count: int = 16, block: int = 13, largest: int = 30_000) -> list[Client]:
    """Public Claude Code conversations, two for each user. Prompts have a fifth of their size."""

    def acts(number: int, chance: random.Random) -> Acts:
        while True:
            seed = chance.getrandbits(30)
            yield float(number)
            for turn in _traced(largest // block)[0][number]:
                yield turn.pause
                yield turn.ask(seed, block)

    return [
        Client("turns", f"agent{number // 2}", "agent", partial(acts, number))
        for number in range(count)
    ]


def traced_agents(count: int, subagents: int = 0) -> list[Client]:
    """The same conversations at their full size, one for each user, with parallel `subagents`."""
    conversations, tasks = _traced((DAY_CONTEXT - LONGEST_REPLY - 1) // TRACE_BLOCK)

    def subagent(turns: list[Turn], seed: int) -> Acts:
        for turn in turns:
            yield turn.pause
            yield turn.ask(seed)

    def acts(chance: random.Random) -> Acts:
        yield chance.uniform(0, DAY_WARM_UP / 2)
        while True:
            seed = chance.getrandbits(30)
            for number, turn in enumerate(chance.choice(conversations), 1):
                yield turn.ask(seed)
                if subagents and number % SUBAGENTS_EVERY == 0:
                    chosen = chance.sample(tasks, subagents)
                    yield Together([subagent(one, chance.getrandbits(30)) for one in chosen])
                yield turn.pause

    return [Client("turns", f"agent{number}", "agent", acts) for number in range(count)]


def readers(history: int, count: int = 3) -> list[Client]:
    """Each has pasted a document of `history` tokens, and keeps asking about it."""

    def acts(chance: random.Random) -> Acts:
        prompt = [_new(chance, history)]
        while True:
            yield 5 + chance.expovariate(1 / 40)
            yield Ask(prompt, 200)
            prompt = [*prompt, Passage(200, kind="reply"), _new(chance, 40)]

    return [Client("chat", f"chat{number}", "chat", acts) for number in range(count)]


class Day(NamedTuple):
    """A lab's working day: people at coding agents, beside people who chat."""

    agents: int
    script: bool = False  # the `documents` script runs too
    history: int = 0  # the tokens with which each chat begins; 0 for ten people's short questions
    subagents: int = 0

    def clients(self) -> list[Client]:
        chats = readers(self.history) if self.history else people(10, pause=30)
        return chats + traced_agents(self.agents, self.subagents) + DOCUMENTS * self.script


TWO, TWENTY = people(2, pause=40), people()
DOCUMENTS, ESSAYS = script("documents", 8000, 100), script("essays", 50, 1500)
TUNED_LOADS = {
    "quiet": TWO + DOCUMENTS,
    "labels": TWO + script("labels", 1500, 10),
    "sources": people(4, 6000, 300, 40) + script("documents", 28_000, 100, connections=4),
    "documents": TWENTY + DOCUMENTS,
    "agents": TWENTY + agents(),
}
OTHER_LOADS = {
    "mixed": TWENTY + DOCUMENTS + agents() + ESSAYS,
    "agent trace": TWENTY + small_traced_agents(),
    "role-play": TWENTY + role_players() + DOCUMENTS,
    "small and dense": TWENTY + script("small", 400, 1) + script("dense", 1900, 4, "digits"),
    "other sizes": people(prompt=700, reply=150)
    + agents(users=3, start=14_000, step=2500, reply=300)
    + script("documents", 3000, 400),
    "no chat": DOCUMENTS,
    "many short": TWENTY + [one for name in "abcdef" for one in script(name, 1200, 300)],
}
LOADS = TUNED_LOADS | OTHER_LOADS


def only_chat(clients: Sequence[Client]) -> list[Client]:
    return [client for client in clients if client.kind == "chat"]
