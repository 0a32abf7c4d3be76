"""The members of a community, as loads: people who chat, coding agents and scripts.

A load holds no text and no clock, so the simulator and the real-time benchmarks can both play it.
"""

import json
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Literal, NamedTuple

# Each is one token in the timed GPU's vocabulary, with the space before it.
WORDS = "river stone cloud table window garden paper light water house green small open write"
TRACE = Path(__file__).parent / "data" / "agent_conversations.jsonl"
TRACE_BLOCK, TRACE_LARGEST, TRACE_LONGEST_PAUSE = 13, 30_000, 120  # a block had 64 tokens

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


Acts = Iterator[Ask | float]  # a number is a pause, in seconds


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


@cache
def _conversations() -> list[list[tuple[float, list[int], int]]]:
    """Each turn's pause, blocks and reply, of the conversations with 20 turns that fit."""
    found = []
    for line in TRACE.read_text().splitlines():
        turns = []
        for turn in json.loads(line)["requests"]:
            blocks = [
                one for low, high in turn.get("hash_runs", ()) for one in range(low, high + 1)
            ]
            if blocks and len(blocks) * TRACE_BLOCK <= TRACE_LARGEST:
                pause = min(turn.get("think_time") or 0, TRACE_LONGEST_PAUSE)
                turns.append((pause, blocks, max(1, min(turn["out"], 2000))))
        if len(turns) >= 20:
            found.append(turns)
    return found


def traced_agents(count: int = 16) -> list[Client]:
    """Public Claude Code conversations, two for each user. Prompts have a fifth of their size."""

    def acts(number: int, chance: random.Random) -> Acts:
        while True:
            seed = chance.getrandbits(30)
            yield float(number)
            for pause, blocks, reply in _conversations()[number]:
                yield float(pause)
                yield Ask([Passage(TRACE_BLOCK, seed + block) for block in blocks], reply)

    return [
        Client("turns", f"agent{number // 2}", "agent", partial(acts, number))
        for number in range(count)
    ]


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
    "agent trace": TWENTY + traced_agents(),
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
