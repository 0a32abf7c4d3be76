"""A community's members on one simulated engine, with or without our queue between them."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import orjson
from msgspec import structs

from bench.members import TIERS, Acts, Ask, Client, Together
from bench.record import WARM_UP, Record
from bench.simulator.clock import Clock
from bench.simulator.engine import WORD, SimulatedEngine
from bench.timed_gpu.gpus import Gpu
from llm_server.fleet.monitor import DISCOVERY_SECONDS
from llm_server.policy.costs import FIXED_PRICES, Prices, prices_to_publish
from llm_server.policy.history import Circumstances, counts_of
from llm_server.policy.prompt_size import prefix_hashes
from llm_server.protocol.receipt import free_receipt
from llm_server.scheduling.receipts import with_bill, with_times
from llm_server.scheduling.timing import Timing
from llm_server.standalone.pacer.contract import SKIP_RAM
from llm_server.store.queue import Grant, Settlement

CLIENT_SECONDS = 0.002  # from a reply's end to the client's next act


@dataclass
class Call:
    """One request that has not ended."""

    client: Client
    go_on: Callable[[], None]  # with the client's next act
    prompt: list[int]
    reply: int
    sent: float
    expected_wait: float = 0
    granted: float = 0
    arrivals: list[float] = field(default_factory=list)


def _token_ids(ask: Ask) -> list[int]:
    ids: list[int] = []
    for tokens, seed, kind in ask.prompt:
        ids += [WORD] * tokens if kind == "reply" else [WORD + 1 + seed] * tokens
    return ids


class Community:
    """One run. `queue` is the tests' ClockedQueue, or None for vLLM alone."""

    def __init__(
        self,
        gpu: Gpu,
        config: Any,
        queue: Any,
        chat_speed: float | None = None,
        cache: Any = None,
        bus: Any = None,
        warm_up: float = WARM_UP,
    ) -> None:
        self._clock, self._queue = Clock(), queue
        self.engine = SimulatedEngine(self._clock, gpu, config, self._take_output, cache, bus)
        self._extra_args = {"chat_speed": chat_speed} if chat_speed else {}
        self._takes_priorities = config.scheduler_config.policy == "priority"
        self._record = Record(warm_up)
        self._calls: dict[str, Call] = {}
        self._numbers = itertools.count()
        self._queue_start = queue and queue.now
        self._wake_at = math.inf

    def play(self, clients: Sequence[Client], seed: int, seconds: float) -> Record:
        if self._queue:
            self._clock.after(1, self._heartbeat)
            self._publish_prices()
        for number, client in enumerate(clients):
            self._act(client, client.acts(random.Random(f"{seed} {number}")))
        self.engine.run_until(self._record.begin + seconds)
        for call in self._calls.values():
            self._record.add_call(call.client, call.sent, call.arrivals, self._clock.now)
        return self._record

    def _act(self, client: Client, acts: Acts, at_end: Callable[[], None] | None = None) -> None:
        act, go_on = next(acts, None), partial(self._act, client, acts, at_end)
        if isinstance(act, Ask):
            self._send(Call(client, go_on, _token_ids(act), act.reply, self._clock.now))
        elif isinstance(act, Together):
            self._branch(client, act.branches, go_on)
        elif act is not None:
            self._clock.after(act, go_on)
        elif at_end:
            at_end()

    def _branch(self, client: Client, branches: Sequence[Acts], go_on: Callable[[], None]) -> None:
        ended = itertools.count(1)

        def end_one() -> None:
            if next(ended) == len(branches):
                go_on()

        for acts in branches:
            self._act(client, acts, end_one)

    def _send(self, call: Call) -> None:
        client = call.client
        if not self._queue:
            self._calls[name := str(next(self._numbers))] = call
            priority = int(self._takes_priorities and client.kind != "chat")
            self.engine.add(name, call.prompt, call.reply, priority)
            return
        weight, concurrent = TIERS[client.tier]
        fields = {"weight": weight, "limits": {"concurrent": concurrent}, "exact_size": True}
        fields["prefix_hashes"] = prefix_hashes(orjson.dumps(call.prompt), client.user.encode())
        with self._redis() as queue:
            name, admission = queue.ask(client.user, len(call.prompt), call.reply, **fields)
            self._calls[name], call.expected_wait = call, admission.forecast or 0

    def _take_output(self, output: Any) -> None:
        call = self._calls[name := output.request_id]
        is_first = not call.arrivals
        call.arrivals += [self._clock.now] * len(output.new_token_ids)
        if is_first and self._queue and self._queue.grants[name].reports_first_token:
            with self._redis() as queue:
                queue.first_token(name)
        if output.finish_reason is not None:
            self._finish(name)

    def _finish(self, name: str) -> None:
        call, cached = self._calls.pop(name), self.engine.cached.pop(name)
        self._record.add_call(call.client, call.sent, call.arrivals, self._clock.now)
        self._record.add_reply(call.client, call.arrivals, len(call.prompt), cached, call.reply)
        if self._queue:
            if self._clock.now >= self._record.begin:
                self._record.history.update(
                    self._history_of(call, self._queue.grants[name], cached)
                )
            with self._redis() as queue:
                queue.end(name, cached=cached)
        self._clock.after(CLIENT_SECONDS, call.go_on)

    def _history_of(self, call: Call, grant: Grant, cached: int) -> dict[str, float]:
        """By the code that a real request's end runs."""
        prices, timing = self._queue.capacity.get("prices") or FIXED_PRICES, Timing(call.sent)
        timing.begin_call(call.granted)
        timing.note_token(call.arrivals[0])
        bill = Settlement("", "done", len(call.prompt), call.reply, cached, cached_is_known=True)
        receipt = with_bill(free_receipt("", int(self._clock.now), "", "m", {}, None), bill, grant)
        receipt = with_times(receipt, timing, prices, self._clock.now)
        receipt = structs.replace(receipt, waited_for=grant.waited_for)
        room = max(self._queue.capacity[name] or 0 for name in ("kv_tokens", "ram_tokens"))
        facts = grant.light, grant.cache_needed, grant.pause_seconds, room
        return counts_of(receipt, Circumstances(call.client.user, prices, *facts))

    @contextmanager
    def _redis(self) -> Iterator[Any]:
        """Around a call of a script: sets Redis's time first, and then starts what it granted."""
        queue, clock = self._queue, self._clock
        queue.advance(self._queue_start + clock.now - queue.now)
        yield queue
        for name in queue.granted:
            call, grant = self._calls[name], queue.grants[name]
            call.granted = clock.now
            extra = self._extra_args | ({"kv_transfer_params": SKIP_RAM} if grant.skips_ram else {})
            self._record.add_forecast(call.expected_wait, clock.now - call.sent)
            self.engine.add(name, call.prompt, call.reply, grant.priority or 0, extra)
        queue.granted.clear()
        seconds, queue.wake_in = queue.wake_in, None
        if seconds and clock.now + seconds < self._wake_at:
            self._wake_at = clock.now + seconds
            clock.after(seconds + 0.001, partial(self._wake, self._wake_at))

    def _wake(self, moment: float) -> None:
        if moment == self._wake_at:  # else an earlier wake has replaced this one
            self._wake_at = math.inf
            with self._redis() as queue:
                queue.queue.dispatch()

    def _heartbeat(self) -> None:
        with self._redis() as queue:
            made = {name: len(self._calls[name].arrivals) for name in queue.running}
            queue.queue.heartbeat(dict.fromkeys(self._calls) | made)
        self._clock.after(1, self._heartbeat)

    def _publish_prices(self) -> None:
        if self._queue.capacity["pacer"]:
            terms, published = self.engine.prices(), self._queue.capacity.get("prices")
            prices = prices_to_publish(Prices(**terms) if terms else None, published)
            with self._redis() as queue:
                queue.publish_again(prices=prices)
        self._clock.after(DISCOVERY_SECONDS, self._publish_prices)
