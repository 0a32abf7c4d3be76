"""The pacer on vLLM's real scheduler, in virtual time. ../test_pacer_on_schedulers.py runs this."""

import dataclasses
import itertools
import logging
from collections import defaultdict
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

import bench.simulator  # noqa: F401  # it sets vLLM's environment, so it comes first
from bench.simulator.caches import attention_cache, mamba_cache

# isort: split
import pytest
from pacer import contract, vllm_adapter
from pacer.prompts import CHAT, HEAVY, IDLE
from prometheus_client import REGISTRY
from vllm import SamplingParams, __version__
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import RequestStatus

from bench.simulator.clock import Clock
from bench.simulator.engine import WORD, SimulatedEngine, vllm_config
from bench.timed_gpu.gpus import GPUS, Host

FAST, SLOW = GPUS["4090-8b"], GPUS["3090-27b"]
SMALL_CACHE = dataclasses.replace(FAST, kv_tokens=20_000)


class Engine(SimulatedEngine):
    """Keeps the time of each token. With drafts, it accepts one in each step."""

    def __init__(self, gpu, config, kv_cache=None, bus=None):
        super().__init__(Clock(), gpu, config, self._take, kv_cache, bus)
        self.sent, self.tokens, self.ended, self.steps = {}, defaultdict(list), set(), []
        self._numbers, self._again = itertools.count(), {}

    def ask(self, priority, prompt, reply, again=False, text=None, **fields):
        """With `again`, each such request is followed by another. A `text` is a token's id."""
        number = next(self._numbers)
        name = str(number)
        self.last = self.add(name, [text or 1000 + number] * prompt, reply, priority, **fields)
        self.sent[name] = self.clock.now
        if again:
            self._again[name] = partial(self.ask, priority, prompt, reply, again, **fields)
        return name

    def run(self, seconds):
        self.run_until(self.clock.now + seconds)

    def first_token(self, name):
        return self.tokens[name][0] - self.sent[name]

    def longest_gap(self, name):
        return max(later - earlier for earlier, later in itertools.pairwise(self.tokens[name]))

    def chat(self, seconds=8, **fields):
        """One chat's first token and speed."""
        name = self.ask(CHAT, 300, 60, **fields)
        self.run(seconds)
        assert name in self.ended
        return self.first_token(name), 59 / (self.tokens[name][-1] - self.tokens[name][0])

    def finish(self, state=contract.PACING):
        """Every request ends, and leaves nothing behind."""
        self._again.clear()
        self.run(600)
        assert self.ended == set(self.sent) and not self.scheduler.has_requests()
        assert self.scheduler.kv_cache_manager.usage == 0
        assert REGISTRY.get_sample_value(contract.GAUGE, {"engine": "0"}) == state

    def step_seconds(self, step):
        self.steps.append(step.total_num_scheduled_tokens)
        return super().step_seconds(step)

    def model_output(self, step, requests):
        output = super().model_output(step, requests)
        for name, tokens in zip(output.req_ids, output.sampled_token_ids, strict=True):
            tokens += [WORD] * bool(tokens and step.scheduled_spec_decode_tokens.get(name))
        return output

    def _take(self, output):
        name, scheduler = output.request_id, self.scheduler
        self.tokens[name] += [self.clock.now] * len(output.new_token_ids)
        if output.finish_reason is not None:
            self.ended.add(name)
            self._again.pop(name, bool)()
        elif scheduler.num_spec_tokens and not scheduler.scheduler_config.async_scheduling:
            drafts = [[WORD] * scheduler.num_spec_tokens]
            scheduler.update_draft_token_ids(DraftTokenIds([name], drafts))


@pytest.fixture(params=[True, False], ids=["a step ahead", "step by step"])
def configure(request):
    usual = {"policy": "priority", "scheduler_cls": contract.SCHEDULER}
    return partial(vllm_config, async_scheduling=request.param, **usual)


def with_documents(engine, connections=6, **fields):
    for _ in range(connections):
        engine.ask(HEAVY, 8000, 50, again=True, **fields)
    engine.run(3)
    return engine


def test_chat_is_fast_beside_documents_and_follows_the_operators_speed(configure):
    engine = with_documents(Engine(FAST, configure(FAST)))
    first_token, speed = engine.chat()
    assert first_token < 0.2 and speed > 31
    assert engine.chat(extra_args={"chat_speed": 15})[1] == pytest.approx(15, rel=0.1)
    assert engine.chat(extra_args={"chat_speed": "fast"})[1] > 31
    engine.finish()


def test_heavy_work_and_the_idle_lane_go_on_however_many_people_chat(configure):
    engine = Engine(FAST, configure(FAST))
    for _ in range(30):
        engine.ask(CHAT, 2000, 5, again=True)
    heavy, idle = engine.ask(HEAVY, 8000, 50, again=True), engine.ask(IDLE, 1000, 4)
    engine.run(70)
    assert {heavy, idle} <= engine.ended
    assert max(map(engine.longest_gap, (heavy, idle))) <= contract.LONGEST_REST
    engine.finish()


def test_the_idle_lane_is_read_last(configure):
    engine = Engine(FAST, configure(FAST))
    names = [engine.ask(priority, 6000, 1) for priority in (IDLE, HEAVY, CHAT)]
    engine.finish()
    assert sorted(names, key=engine.first_token) == names[::-1]


@pytest.mark.parametrize(("holder", "comer"), [(HEAVY, CHAT), (IDLE, CHAT), (IDLE, HEAVY)])
@pytest.mark.parametrize("short_of", ["memory", "slots"])
def test_room_is_made_for_a_higher_priority(configure, holder, comer, short_of):
    engine = Engine(SMALL_CACHE, configure(SMALL_CACHE, max_num_seqs=8))
    for _ in range(6 if short_of == "memory" else 8):
        engine.ask(holder, 3000 if short_of == "memory" else 100, 300)
    engine.run(2)
    name = engine.ask(comer, 5000, 10)
    engine.finish()
    assert engine.first_token(name) < 0.6


def test_a_chat_that_other_chat_keeps_out_preempts_nobody_and_stops_no_prompt(configure):
    engine = Engine(SMALL_CACHE, configure(SMALL_CACHE))
    engine.ask(HEAVY, 4000, 1)
    heavy = engine.last
    engine.run(0.05)
    engine.ask(CHAT, 12_000, 1000)
    engine.run(1.5)
    blocked = engine.ask(CHAT, 12_000, 10)
    engine.finish()
    assert heavy.num_preemptions == 0 and engine.first_token("0") < 4 < engine.first_token(blocked)


def test_replies_that_outgrow_the_cache_all_end_and_chat_stays_fast(configure):
    engine = Engine(SMALL_CACHE, configure(SMALL_CACHE))
    requests = [engine.ask(HEAVY, 500, 2000) and engine.last for _ in range(20)]
    engine.run(12)
    assert max(engine.chat(3)[0] for _ in range(5)) < 0.25
    engine.finish()
    assert any(request.num_preemptions for request in requests)


def test_requests_may_be_aborted_at_any_moment(configure):
    engine = with_documents(Engine(SMALL_CACHE, configure(SMALL_CACHE)))
    for number in range(60):
        name = engine.ask(number % 3, 6000, 500)
        engine.run(0.001 + number * 0.013)
        engine.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
        engine.ended.add(name)
    engine.finish()


def with_images(gpu, config):
    """As for Gemma, whose images cannot be split."""
    config.scheduler_config.disable_chunked_mm_input = True
    engine = Engine(gpu, config)
    engine.scheduler.max_num_encoder_input_tokens = 4096
    engine.scheduler.encoder_cache_manager = EncoderCacheManager(cache_size=4096)
    return engine


def ask_with_images(engine, priority):
    places = [PlaceholderRange(offset, length) for offset, length in ((0, 280), (300, 1120))]
    name = f"{priority} {len(engine.sent)}"
    images = [MultiModalFeatureSpec(None, "image", f"{name} {one.offset}", one) for one in places]
    return engine.ask(priority, 1500, 5, mm_features=images)


def test_images_that_cannot_be_split_are_read_beside_others(configure):
    engine = with_documents(with_images(SLOW, configure(SLOW)), 1)
    engine.ask(CHAT, 100, 1000)
    names = [ask_with_images(engine, priority) for priority in (CHAT, CHAT, HEAVY)]
    engine.run(20)
    assert set(names) <= engine.ended and engine.first_token(names[0]) < 2.5
    assert max(engine.steps) < 1200
    engine.finish()


@pytest.mark.parametrize(("gpu", "block"), [(FAST, 528), (FAST, 1600), (SLOW, 160), (SLOW, 784)])
def test_mambas_blocks_stall_no_prompt(configure, gpu, block):
    config = configure(gpu)
    vars(config.cache_config).update(block_size=block, mamba_cache_mode="align")
    engine = Engine(gpu, config, mamba_cache(200_000 // block, block, 1))
    assert engine.scheduler.need_mamba_block_aligned_split
    for _ in range(20):
        engine.ask(HEAVY, 50, 600)
    document = engine.ask(HEAVY, 8000, 5, again=True)
    engine.run(3)
    assert engine.chat(20)[0] < (0.25 if gpu is FAST else 0.5) and document in engine.ended
    engine.finish()


def test_with_drafts_prompts_are_paced_and_replies_never_rest(configure):
    engine = with_documents(Engine(FAST, configure(FAST, drafts=3)))
    idle = engine.ask(IDLE, 20, 2000)
    engine.run(10)
    first_token, speed = engine.chat(extra_args={"chat_speed": 40})
    assert first_token < 0.35 and speed == pytest.approx(40, rel=0.15)
    engine.finish()
    assert engine.longest_gap(idle) < 0.25


def test_more_adapters_than_places_all_get_their_turn(configure):
    config = configure(FAST)
    config.lora_config = LoRAConfig(max_loras=1)
    first, second = (LoRARequest(str(number), number, "folder") for number in (1, 2))
    engine = with_documents(Engine(FAST, config), 4, lora_request=first)
    assert engine.chat(lora_request=first)[0] < 0.2
    assert engine.chat(20, lora_request=second)[0] < 15
    engine.finish()


def test_a_grammar_that_is_being_compiled_holds_up_nobody(configure):
    engine = with_documents(Engine(FAST, configure(FAST)))
    sampling = SamplingParams(max_tokens=1, structured_outputs=StructuredOutputsParams(regex="a"))
    name, compiled = engine.ask(CHAT, 300, 1, sampling_params=sampling), Future()
    engine.last.structured_output_request.grammar = compiled
    before = sum(engine.steps)
    assert engine.chat(5)[0] < 0.25 and sum(engine.steps) - before > 35_000
    accepts_all = {"accept_tokens": lambda *_: True, "is_terminated": bool}
    compiled.set_result(SimpleNamespace(**accepts_all, validate_tokens=list))
    engine.finish()
    assert 5 < engine.first_token(name) < 6


@pytest.mark.parametrize("kind", ["speech", "pooling"])
def test_a_model_whose_prompts_are_not_cut_keeps_vllms_scheduler(configure, kind):
    config = configure(FAST, enable_chunked_prefill=kind == "pooling")
    config.model_config.runner_type = "pooling" if kind == "pooling" else "generate"
    engine = Engine(FAST, config)
    assert not isinstance(engine.scheduler, vllm_adapter.PacedScheduler)
    for _ in range(4 if kind == "speech" else 0):  # test_other_models.py runs real pooling models
        engine.ask(HEAVY, 2000, 5)
    engine.finish(contract.UNSUITED)


@pytest.mark.parametrize("size", ["pipeline_parallel_size", "data_parallel_size"])
def test_ranks_that_share_their_steps_get_a_fixed_chunk(configure, size):
    config = configure(GPUS["h100-8b"])
    setattr(config.parallel_config, size, 2)
    engine = with_documents(Engine(FAST, config), 2)
    assert engine.chat()[0] < 0.25 and max(engine.steps[5:-5]) <= 2048
    engine.finish(contract.UNSUITED)


@pytest.mark.parametrize("where", ["plan", "begin_step", "end_step"])
def test_an_error_in_the_pacer_logs_once_and_leaves_a_fixed_chunk(configure, monkeypatch, where):
    engine, logged = with_documents(with_images(FAST, configure(FAST)), 2), []
    engine.ask(CHAT, 100, 1000)
    monkeypatch.setattr(logging.getLogger("vllm.pacer"), "handle", logged.append)
    monkeypatch.setattr(vllm_adapter.Pacer, where, lambda *_: 1 / 0)
    engine.run(1)
    engine.steps.clear()
    assert engine.chat(3)[0] < 0.25 and max(engine.steps) <= 3 * contract.FIXED_CHUNK + 4
    with_image = ask_with_images(engine, HEAVY)
    engine.run(3)
    assert with_image in engine.ended and len(logged) == 1
    engine.finish(contract.FAILED)


def test_a_vllm_that_lacks_what_the_pacer_reads_at_its_start_still_serves(configure, monkeypatch):
    monkeypatch.setattr(vllm_adapter, "Limits", None)
    engine = with_documents(Engine(FAST, configure(FAST)), 2)
    assert engine.chat(3)[0] < 0.25
    engine.finish(contract.FAILED)


def test_a_pause_does_not_spoil_what_was_learnt(configure):
    engine = with_documents(Engine(FAST, configure(FAST)))
    engine.clock.advance_to(engine.clock.now + 30)
    engine.steps.clear()
    first_token, speed = engine.chat(3)
    assert first_token < 0.2 and speed > 31 and 1400 < max(engine.steps) <= 2048
    engine.finish()


def test_the_pacer_reports_prices_that_match_the_card(configure):
    with_documents(Engine(FAST, configure(FAST))).run(10)
    read = REGISTRY.get_sample_value(contract.PRICE_GAUGE, {"term": "read"})
    assert FAST.token < read < 1.3 * FAST.token


@pytest.fixture
def with_ram(configure):
    """An engine that has read a conversation of 15,000 tokens, and has it only in RAM by now."""
    if not __version__.startswith("0.36"):
        pytest.skip("the simulator builds this connector as vLLM 0.36 does")
    from bench.simulator import ram
    from bench.timed_gpu.bus import Bus

    config, host = configure(SMALL_CACHE), Host(73_728, 32e9, 6e9)
    cache = ram.with_ram(attention_cache(SMALL_CACHE.kv_tokens // 16), config, host)
    engine = Engine(SMALL_CACHE, config, cache, Bus(host.seconds(16)))
    engine.ask(HEAVY, 15_000, 1, text=7)
    engine.run(5)
    for _ in range(12):
        engine.ask(HEAVY, 2000, 1, extra_args={"kv_transfer_params": contract.SKIP_RAM})
    engine.run(5)
    return engine


def test_a_prompt_in_ram_is_short_and_holds_nobody_up_while_it_is_loaded(with_ram):
    skips = {"extra_args": {"kv_transfer_params": contract.SKIP_RAM}}
    document = with_ram.ask(HEAVY, 4000, 1, **skips)
    turn = with_ram.ask(HEAVY, 15_100, 1, text=7)
    with_ram.run(0.02)
    question = with_ram.ask(CHAT, 300, 1, **skips)
    with_ram.finish()
    assert with_ram.cached[turn] > 14_900
    assert with_ram.first_token(question) < 0.2 < with_ram.first_token(turn) < 0.6
    assert with_ram.first_token(document) < 0.6


def test_a_request_may_be_aborted_at_any_moment_of_its_load(with_ram):
    for number in range(30):
        name = with_ram.ask(
            number % 3, 15_100, 50, text=7, extra_args={contract.EMPTY_GPU_CACHE: 1}
        )
        with_ram.run(0.001 + number * 0.01)
        with_ram.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
        with_ram.ended.add(name)
        with_ram.run(0.5)
    with_ram.finish()
