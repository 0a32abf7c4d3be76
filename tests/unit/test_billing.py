import pytest

from llm_server.config.settings import Price, Rates
from llm_server.protocol.events import Usage
from llm_server.scheduling.billing import EngineCall, bill
from llm_server.store.queue import TicketSpec


def settled(*calls, **fields):
    return bill(
        TicketSpec("id", "u", "k", None, "m", "m", 0, 0, 1, 1, {}, **fields), "done", calls, 0.1
    )


def test_cached_tokens_count_a_tenth():
    one = settled(EngineCall(Usage(130, 7, cached=30, cached_is_known=True)))
    assert (one.prompt, one.cached, one.charged) == (130, 30, 110)


def test_a_reply_that_was_cut_off_costs_what_a_whole_one_would():
    whole = EngineCall(Usage(100_000, 20, cached=99_000, cached_is_known=True), expected_cached=5)
    cut_off = EngineCall(Usage(100_000, 20), expected_cached=99_000)
    assert settled(whole).charged == settled(cut_off).charged == 10_920


@pytest.mark.parametrize(("seconds", "tokens"), [(0, 3), (2, 43), (99, 500)])
def test_unseen_work_is_billed_by_time_up_to_the_limit(seconds, tokens):
    call = EngineCall(
        Usage(0, 3, unseen_seconds=seconds), 15, tokens_per_second=20, output_limit=500
    )
    assert (settled(call).prompt, settled(call).completion) == (15, tokens)


def test_batches_add_up_and_the_idle_lane_is_billed_apart():
    one = settled(EngineCall(Usage(10, 1)), EngineCall(Usage(20, 2)), lane="idle")
    assert (one.charged, one.idle_tokens) == (0, 33)


def test_a_cost_weighs_tokens_in_quotas_and_a_price_has_no_discount_for_the_cache():
    call = EngineCall(Usage(130, 7, cached=30, cached_is_known=True))
    one = settled(call, rates=Rates(2, 8), price_rates=Price(0.4, 1.6))
    assert (one.prompt, one.completion, one.charged, one.money) == (130, 7, 206 + 56, 64)
