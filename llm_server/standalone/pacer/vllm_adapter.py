"""Puts the pacer into vLLM's scheduler. This is the only file that uses vLLM's internals.

    vllm serve MODEL --scheduling-policy priority --scheduler-cls pacer.vllm_adapter.scheduler

vLLM's own code still builds each step. We only choose what it sees: how many tokens the step may
have, which running requests rest, and which waiting ones are on offer.

| the engine has | it gets |
|---|---|
| Prompts that cannot be cut: speech, most embeddings. Diffusion. Any pooling | vLLM's scheduler |
| Steps that wait for others: pipelines, ranks that step together | A fixed chunk |
| KV transfer, but for vLLM's usual cache in RAM | A fixed chunk |
| An error in the pacer | A fixed chunk from then on |
| Anything else | The pacer |
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any, TypeVar

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.request_queue import FCFSRequestQueue
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

from .contract import EMPTY_GPU_CACHE, FAILED, FIXED_CHUNK, FIXED_STEP, PACING, SKIP_RAM, UNSUITED
from .gauges import report_prices, report_state
from .pacer import Pacer
from .plan import Demand, Limits, Plan
from .prompts import (
    CHAT,
    IDLE,
    OVERDUE_SECONDS,
    SHORTEST_CHUNK,
    Holder,
    Prompt,
    readable,
    retry_at,
    seconds_to_read,
    to_preempt,
)
from .step_cost import Work, chunk_work

STEPS_BETWEEN_PRICES = 64

_log = logging.getLogger("vllm.pacer")
_computed = attrgetter("num_computed_tokens")
_Result = TypeVar("_Result")


def scheduler(vllm_config: Any, **arguments: Any) -> Any:
    """Builds the scheduler that suits this engine. `--scheduler-cls` names this function.

    vLLM calls it like a class, after deciding whether to use async scheduling.
    """
    own, ahead = vllm_config.scheduler_config, vllm_config.scheduler_config.async_scheduling
    if vllm_config.diffusion_config is not None:
        name = "DiffusionAsyncScheduler" if ahead else "DiffusionScheduler"
        chosen = resolve_name(f"vllm.v1.core.sched.diffusion_scheduler:{name}")
    elif not own.enable_chunked_prefill or vllm_config.model_config.runner_type != "generate":
        chosen = AsyncScheduler if ahead else Scheduler
    else:
        chosen = PacedAsyncScheduler if ahead else PacedScheduler
    _report(vllm_config, UNSUITED)
    return chosen(vllm_config=vllm_config, **arguments)


def _report(vllm_config: Any, state: int) -> None:
    report_state(vllm_config.parallel_config.data_parallel_index, state)


class PacedScheduler(Scheduler):  # type: ignore[misc]
    """vLLM's scheduler, with each step steered by the pacer for as long as that works."""

    clock = staticmethod(time.monotonic)

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._full_budget: int = self.max_num_scheduled_tokens
        self._steering: _Steering | None = None
        if not self._can_be_paced():
            self._use_fixed_chunk()
            return
        try:
            self._steering = _Steering(self)
            _report(self.vllm_config, PACING)
        except Exception:
            self._give_up()

    def add_request(self, request: Any) -> None:
        if _extra_args(request).get(EMPTY_GPU_CACHE):
            self.reset_prefix_cache()
        super().add_request(request)
        if not self._steering:
            self._widen_fixed_chunk(request)

    def schedule(self, *arguments: Any, **options: Any) -> Any:
        offered = self._safely(_Steering.before_step)
        if offered is None:
            return super().schedule(*arguments, **options)
        with self._showing_only(offered):
            step = super().schedule(*arguments, **options)
        self._safely(_Steering.after_step, step)
        return step

    def update_from_output(self, *arguments: Any, **options: Any) -> Any:
        self._safely(_Steering.before_output)
        outputs = super().update_from_output(*arguments, **options)
        self._safely(_Steering.after_output, outputs)
        return outputs

    def _can_be_paced(self) -> bool:
        parallel, own = self.parallel_config, self.scheduler_config
        if parallel.pipeline_parallel_size > 1 or parallel.data_parallel_size > 1:
            return False
        if not self.connector:
            return True
        # Either of these brings in a further queue of waiting requests.
        limits = ("max_num_inflight_kv_loads", "max_async_kv_loads_per_step")
        limits_loads = any(getattr(own, name, None) for name in limits)
        return type(self.connector).__name__ == "OffloadingConnector" and not limits_loads

    @contextmanager
    def _showing_only(self, offered: list[Any]) -> Iterator[None]:
        """Hides the other waiting requests, and those that vLLM has loaded from RAM."""
        waiting, holding = self.waiting, self.kv_holding_waiting  # type: ignore[has-type]
        if offered:
            waiting.remove_requests(offered)
            holding.remove_requests(offered)
        self.waiting, self.kv_holding_waiting = FCFSRequestQueue(offered), FCFSRequestQueue()
        try:
            yield
        finally:  # what is left there was not admitted, is being loaded, or has been preempted
            left = [*self.waiting, *self.kv_holding_waiting]
            self.waiting, self.kv_holding_waiting = waiting, holding
            for request in left:
                self._enqueue_waiting_request(request)

    def _safely(self, action: Callable[..., _Result], *arguments: Any) -> _Result | None:
        try:
            return action(self._steering, *arguments) if self._steering else None
        except Exception:
            self._give_up()
            return None

    def _give_up(self) -> None:
        _log.exception("The pacer has failed. Prompts are now read in chunks of a fixed size.")
        self._steering = None
        self._use_fixed_chunk()
        _report(self.vllm_config, FAILED)

    def _use_fixed_chunk(self) -> None:
        own = self.scheduler_config
        own.long_prefill_token_threshold = own.long_prefill_token_threshold or FIXED_CHUNK
        step = max(FIXED_STEP, 2 * self.max_num_running_reqs * (1 + self.num_spec_tokens))
        self.max_num_scheduled_tokens = min(self._full_budget, step)
        for request in self.requests.values():
            self._widen_fixed_chunk(request)

    def _widen_fixed_chunk(self, request: Any) -> None:
        """An image that cannot be split would never be read in a chunk that is smaller."""
        own = self.scheduler_config
        for item in request.mm_features if own.disable_chunked_mm_input else ():
            whole = item.mm_position.length + SHORTEST_CHUNK
            own.long_prefill_token_threshold = max(own.long_prefill_token_threshold, whole)
            step = max(self.max_num_scheduled_tokens, whole + self.max_num_running_reqs)
            self.max_num_scheduled_tokens = min(self._full_budget, step)


class PacedAsyncScheduler(PacedScheduler, AsyncScheduler):  # type: ignore[misc]
    """The same, for a vLLM that plans each step while the one before it runs."""


class _Steering:
    """Turns the scheduler's state into the pacer's plain values, and its plans into settings."""

    def __init__(self, vllm: Any) -> None:
        self._vllm = vllm
        budget = vllm.max_num_scheduled_tokens
        limits = Limits(
            budget,
            vllm.scheduler_config.long_prefill_token_threshold or budget,
            vllm.cache_config.block_size if vllm.need_mamba_block_aligned_split else 1,
            # vLLM's model runner keeps a reply's drafts from one step to the very next.
            may_rest_replies=not vllm.num_spec_tokens,
        )
        self.pacer = Pacer(limits)
        alignment = getattr(vllm, "prefill_chunk_alignment", 1)  # new in 0.36
        self._least = max(SHORTEST_CHUNK, 2 * vllm.num_prefill_lookahead, 2 * alignment)
        self._prompts: dict[str, Prompt] = {}
        self._admitted: set[str] = set()  # those of them that have a place in the cache
        self._loading: set[str] = set()  # and those on their way from RAM
        self._plan = Plan()
        self._needs_room: Prompt | None = None
        self._tokens_per_step = 1.0

    def before_step(self) -> list[Any]:
        """Sets the scheduler up for the next step. Returns the waiting requests to offer it."""
        vllm, now = self._vllm, self._vllm.clock()
        if self._needs_room:
            self._make_room(self._needs_room, now)
        replies, works, reading = self._sort_running()
        self._follow_prompts(reading, now)
        plan = self._plan = self.pacer.plan(self._demand(replies[CHAT], works, now))
        # Others may have read, or evicted, the start of a waiting prompt since we last looked.
        if [one for one, _ in plan.chunks if not one.admitted and self._measure(one)]:
            plan = self._plan = self.pacer.plan(self._demand(replies[CHAT], works, now))

        chosen = [vllm.requests[prompt.name] for prompt, _ in plan.chunks]
        resting = [request for request in reading if request not in chosen]
        for priority, requests in enumerate(replies):
            resting += requests if plan.replies and priority not in plan.replies else ()
        for request in resting:
            request.next_decode_eligible_step = vllm.current_step + 2
        # vLLM hands out the step's tokens in this order, and then to the waiting requests.
        if chosen:
            admitted = [request for request in chosen if request.request_id in self._admitted]
            others = [request for request in reading if request not in admitted]
            vllm.running[:] = [*replies[0], *replies[1], *replies[2], *admitted, *others]
        vllm.max_num_scheduled_tokens = min(plan.work.tokens, self.pacer.limits.step_tokens)
        return [request for request in chosen if request.status is not RequestStatus.RUNNING]

    def after_step(self, step: Any) -> None:
        vllm, now, scheduled = self._vllm, self._vllm.clock(), step.num_scheduled_tokens
        total, pairs = step.total_num_scheduled_tokens, 0.0
        spare, done_before = self._plan.work.tokens - total, 0
        for prompt, _ in self._plan.chunks:
            if tokens := scheduled.get(prompt.name):
                done = vllm.requests[prompt.name].num_computed_tokens - tokens
                done_before, pairs = done_before + done, pairs + chunk_work(done, tokens).pairs
                prompt.refused_since, prompt.lacks_room = None, False
                self._admitted.add(prompt.name)
                self._note_lookup(prompt)
            elif vllm.requests[prompt.name].status is RequestStatus.WAITING_FOR_REMOTE_KVS:
                prompt.refused_since, prompt.lacks_room, prompt.retry_at = None, False, math.inf
                self._loading.add(prompt.name)
                self._note_lookup(prompt)
            elif spare > 0:  # else the prompts before it were longer than we thought
                self._note_refusal(prompt, now)
                spare = 0  # vLLM may not have looked at those behind it
        context = self._plan.work.context
        if spare:  # such as when a reply has its last token already
            context = sum(map(_computed, map(vllm.requests.get, scheduled))) - total - done_before
        # An image's encoder takes a time that has nothing to do with the step's tokens.
        is_typical = not step.scheduled_encoder_inputs
        self.pacer.begin_step(self._plan, Work(total, context, pairs), is_typical, now)

    def before_output(self) -> None:
        self.pacer.end_step(self._vllm.clock())
        if self._vllm.current_step % STEPS_BETWEEN_PRICES == 0:
            report_prices(self.pacer.prices())

    def after_output(self, outputs: dict[int, Any]) -> None:
        for of_client in outputs.values() if self._vllm.num_spec_tokens else ():
            if made := [len(one.new_token_ids) for one in of_client.outputs if one.new_token_ids]:
                self._tokens_per_step += (sum(made) / len(made) - self._tokens_per_step) / 16

    def _sort_running(self) -> tuple[list[list[Any]], list[Work], list[Any]]:
        """The replies by priority, and their work; and the requests whose prompt is being read."""
        replies: list[list[Any]] = [[], [], []]
        contexts, reading, width = [0, 0, 0], [], 1 + self._vllm.num_spec_tokens
        for request in self._vllm.running:
            if request.is_prefill_chunk:
                reading.append(request)
                continue
            if not CHAT <= (priority := request.priority) <= IDLE:
                priority = _priority(request)
            replies[priority].append(request)
            contexts[priority] += request.num_computed_tokens
        return replies, [Work(width * len(replies[at]), contexts[at]) for at in range(3)], reading

    def _demand(self, chats: list[Any], replies: list[Work], now: float) -> Demand:
        vllm, adapters, most_adapters = self._vllm, set(), 0
        if vllm.lora_config and self._prompts:
            adapters = {_adapter(request) for request in vllm.running} - {0}
            most_adapters = vllm.lora_config.max_loras
        budget, turns = self.pacer.limits.step_tokens, self.pacer.turns
        prompts = readable(self._prompts.values(), adapters, most_adapters, budget, now, turns)
        speed = _chat_speed(chats[-1]) if chats else None
        return Demand(replies, prompts, speed, self._tokens_per_step)

    def _follow_prompts(self, reading: list[Any], now: float) -> None:
        """Brings `_prompts` up to date with vLLM's requests.

        Hundreds may be waiting, so only new prompts and those being read are measured.
        """
        vllm, prompts = self._vllm, self._prompts
        admitted = {request.request_id for request in reading}
        for name in (self._admitted - admitted) | vllm.finished_req_ids:
            prompts.pop(name, None)  # if it was preempted, it is found again below
        self._admitted = admitted
        self._loading &= prompts.keys()
        for name in self._loading & vllm.finished_recving_kv_req_ids:
            self._loading.remove(name)
            prompts[name].retry_at, prompts[name].is_loaded = now, True
        # vLLM also lists a request that has ended, until its blocks are copied to RAM.
        missing = len(vllm.requests) - len(vllm.running) + len(admitted) - len(prompts)
        unknown = (
            request
            for request in reversed(vllm.requests.values())  # the newest first
            if request.request_id not in prompts
            and request.status is not RequestStatus.RUNNING
            and not request.is_finished()
        )
        for request in [*reading, *reversed(list(islice(unknown, missing)))]:
            name = request.request_id
            if name not in prompts:
                prompts[name] = Prompt(name, _priority(request), now, _adapter(request))
                is_kept = vllm.connector and request.kv_transfer_params != SKIP_RAM
                prompts[name].may_be_in_ram = bool(is_kept) and name not in admitted
            prompts[name].admitted = name in admitted
            self._measure(prompts[name])

    def _note_lookup(self, prompt: Prompt) -> None:
        """vLLM has looked for the prompt in RAM, so it now goes by what is really left of it."""
        if prompt.may_be_in_ram:
            prompt.may_be_in_ram, prompt.left = False, 0
            self._measure(prompt)

    def _measure(self, prompt: Prompt) -> bool:
        """Brings a prompt's sizes up to date. Returns whether they have changed."""
        vllm, request = self._vllm, self._vllm.requests[prompt.name]
        done, cache = request.num_computed_tokens, vllm.kv_cache_manager
        if not done and cache.prefix_cache_lookup_enabled(request):
            hashes, most = request.block_hashes, request.num_tokens - 1
            done = cache.coordinator.find_longest_cache_hit(hashes, most)[1]
        left = max(request.num_tokens - done, 1 + vllm.num_spec_tokens)
        if (done, left) == (prompt.done, prompt.left):
            return False
        prompt.done, prompt.left, prompt.least = done, left, self._least
        prompt.seconds = seconds_to_read(prompt, self.pacer.fit.cost)
        for item in request.mm_features if vllm.scheduler_config.disable_chunked_mm_input else ():
            start, length = item.mm_position.offset, item.mm_position.length
            if start - self._least < done < start + length:
                prompt.least = start + length - done + self._least
                break
        return True

    def _note_refusal(self, prompt: Prompt, now: float) -> None:
        request = self._vllm.requests[prompt.name]
        if prompt.refused_since is None:
            prompt.refused_since = now
        prompt.retry_at = retry_at(prompt.refused_since, now)
        is_ready = request.status in (RequestStatus.WAITING, RequestStatus.PREEMPTED)
        prompt.lacks_room = is_ready and not prompt.admitted and self._may_lack_room(request)
        if prompt.lacks_room:
            self._needs_room = prompt
        elif now - prompt.refused_since > OVERDUE_SECONDS:
            # A later vLLM may have a reason that we do not know of to read no short chunk.
            prompt.least = self.pacer.limits.step_tokens

    def _free_tokens(self) -> int:
        cache = self._vllm.kv_cache_manager
        blocks = cache.block_pool.get_num_free_blocks() - cache.watermark_blocks
        return int(blocks * self._vllm.cache_config.block_size)

    def _may_lack_room(self, request: Any) -> bool:
        """Guesses whether vLLM skipped this request for lack of a slot or of cache space.

        vLLM does not give its reason. The estimate is generous, and allows for each group of layers
        taking its own blocks.
        """
        vllm = self._vllm
        groups, block = len(vllm.kv_cache_config.kv_cache_groups), vllm.cache_config.block_size
        most = groups * (request.num_tokens + (3 + vllm.num_spec_tokens) * block)
        return bool(len(vllm.running) >= vllm.max_num_active_reqs or self._free_tokens() < most)

    def _make_room(self, prompt: Prompt, now: float) -> None:
        """Preempts running requests of lower priority so that this waiting prompt fits.

        vLLM itself preempts only to let a running request grow, so a waiting chat would stay out.
        """
        vllm, self._needs_room = self._vllm, None
        if prompt.name not in vllm.requests:
            return
        holders = [
            Holder(one.request_id, _priority(one), one.arrival_time, one.num_computed_tokens)
            for one in vllm.running
        ]
        for name in to_preempt(prompt, holders, self._free_tokens()):
            # In this order, so that the request still runs if this private method has changed.
            vllm._preempt_request(vllm.requests[name], time.monotonic())
            vllm.running.remove(vllm.requests[name])
            prompt.retry_at = now


def _priority(request: Any) -> int:
    return int(min(max(request.priority, CHAT), IDLE))


def _adapter(request: Any) -> int:
    return int(request.lora_request.lora_int_id) if request.lora_request else 0


def _extra_args(request: Any) -> dict[str, Any]:
    return getattr(request.sampling_params, "extra_args", None) or {}


def _chat_speed(request: Any) -> float | None:
    """The operator's `chat_speed` setting, or None if it is not set.

    It is sent with each chat request, in `vllm_xargs`, so that changing it needs no restart.
    """
    speed = _extra_args(request).get("chat_speed")
    return speed if isinstance(speed, int | float) and speed >= 1 else None
