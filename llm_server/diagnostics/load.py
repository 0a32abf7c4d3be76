"""`doctor --load`: a person chats and an agent works, first alone and then beside a script."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import median

import requests

SCRIPT_CONNECTIONS = 8
SCRIPT_PROMPT, CHAT_PROMPT, REPLY = 4000, 200, 64  # tokens
AGENT_HISTORY, TOOL_RESULT = 30_000, 100  # tokens
CHAT_PAUSE_SECONDS, AGENT_PAUSE_SECONDS = 1.5, 4
HISTORY_SECONDS = 120
# Each is one token in any vocabulary that we know of.
_WORDS = "river stone cloud table window garden paper light water house green small open write"


@dataclass(frozen=True)
class Target:
    """Where the load goes: to us, or to the engine directly."""

    url: str
    model: str
    chat_key: str
    script_key: str
    agent_key: str
    script_prompt: int
    history: str  # with which each of the agent's prompts starts


@dataclass
class Measurement:
    """What the person, the agent and the script got in one stretch of time."""

    seconds: float
    first_tokens: list[float] = field(default_factory=list)  # the person's waits
    speeds: list[float] = field(default_factory=list)  # their tokens a second
    turns: list[float] = field(default_factory=list)  # the agent's seconds for each
    prompt_tokens: int = 0  # that the script has had read
    errors: list[str] = field(default_factory=list)

    @property
    def first_token(self) -> float:
        return max(self.first_tokens, default=self.seconds)

    @property
    def speed(self) -> float:
        return median(self.speeds or [0])

    @property
    def turn(self) -> float:
        return median(self.turns or [self.seconds])

    @property
    def work(self) -> float:
        return self.prompt_tokens / self.seconds


def new_text(tokens: int) -> str:
    """No cache has seen it."""
    return " ".join(random.choices(_WORDS.split(), k=tokens))


def read_history(target: Target) -> None:
    """The agent's first turn, which is not timed. If it fails, so will those that are."""
    with suppress(requests.HTTPError):
        list(
            _arrivals(target, target.agent_key, target.history, time.monotonic() + HISTORY_SECONDS)
        )


def measure(
    target: Target, seconds: float, with_script: bool, on_progress: Callable[[float], None]
) -> Measurement:
    """`on_progress` gets the seconds that have passed since it was last called."""
    found, stop, end = Measurement(seconds), threading.Event(), time.monotonic() + seconds

    def arrivals(key: str, prompt: str) -> Iterator[float]:
        try:
            yield from _arrivals(target, key, prompt, end)
        except requests.HTTPError as error:
            found.errors.append(str(error))
            stop.wait(1)

    def chat() -> None:
        stop.wait(CHAT_PAUSE_SECONDS * with_script)
        while (sent := time.monotonic()) < end:
            times = list(arrivals(target.chat_key, new_text(CHAT_PROMPT)))
            found.first_tokens.append((times[0] if times else time.monotonic()) - sent)
            if len(times) > 4:
                found.speeds.append((len(times) - 1) / (times[-1] - times[0]))
            stop.wait(CHAT_PAUSE_SECONDS * random.uniform(0.5, 1.5) * with_script)

    def agent() -> None:
        while (sent := time.monotonic()) < end:
            list(arrivals(target.agent_key, f"{target.history} {new_text(TOOL_RESULT)}"))
            if (now := time.monotonic()) < end:
                found.turns.append(now - sent)
            stop.wait(AGENT_PAUSE_SECONDS)

    def script() -> None:
        while time.monotonic() < end:
            was_read = bool(list(arrivals(target.script_key, new_text(target.script_prompt))))
            found.prompt_tokens += target.script_prompt * was_read

    with ThreadPoolExecutor(2 + SCRIPT_CONNECTIONS) as threads:
        tasks = [
            threads.submit(one)
            for one in [chat, agent, *[script] * SCRIPT_CONNECTIONS * with_script]
        ]
        try:
            while (left := end - time.monotonic()) > 0:
                time.sleep(step := min(left, 0.5))
                on_progress(step)
        finally:  # also after Ctrl-C
            end = time.monotonic()
            stop.set()
    for task in tasks:
        task.result()
    return found


def _arrivals(target: Target, key: str, prompt: str, end: float) -> Iterator[float]:
    """The moment of each token that comes before `end`."""
    body = {"model": target.model, "prompt": prompt, "max_tokens": REPLY, "stream": True}
    with requests.Session() as session, suppress(requests.Timeout, requests.ConnectionError):
        session.trust_env = False
        reply = session.post(
            f"{target.url}/v1/completions",
            json=body | {"ignore_eos": True},
            headers={"Authorization": f"Bearer {key}"},
            stream=True,
            timeout=max(end - time.monotonic(), 0.1),
        )
        if not reply.ok:
            raise requests.HTTPError(f"status {reply.status_code}: {reply.text[:200]}")
        with reply:
            for line in reply.iter_lines(None):
                if (now := time.monotonic()) > end:
                    return
                if line.startswith(b"data: {"):
                    yield now
