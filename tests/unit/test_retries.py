import pytest

from llm_server.engines.control import EngineBusyError, EngineFaultError
from llm_server.engines.refusals import ModelMissingError, engine_refusal
from llm_server.policy.model import Abilities
from llm_server.protocol.errors import ApiError
from llm_server.protocol.job import Job
from llm_server.scheduling.retries import MAX_REMEDIES, Retries, Retry

JOB = Job("chat", "m", b'{"messages":[]}', max_tokens=500, min_tokens=400)


@pytest.fixture
def retries():
    return Retries(Abilities())


def test_a_fault_is_retried_once_and_a_refusal_never(retries):
    assert retries.after(ApiError(400, None, "no"), JOB) is None
    assert [retries.after(EngineFaultError("x"), JOB) for _ in range(2)] == [Retry(), None]


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_engine_is_asked_again_and_again_after_a_pause(retries, status):
    error = engine_refusal(status, b"{}", JOB)
    assert isinstance(error, EngineBusyError)
    assert all(retries.after(error, JOB).pause_seconds > 0 for _ in range(20))


def test_all_that_fits_keeps_the_limit_that_the_timeout_is_made_from(retries):
    words = {"message": "maximum context length is 9 tokens; you requested 500 output tokens"}
    error = engine_refusal(400, words, JOB)
    again = retries.after(error, JOB).job
    assert (again.fills_context, again.max_tokens, again.min_tokens) == (True, 500, 0)
    assert retries.after(error, again) is None


def test_remedies_end(retries):
    job = Job("chat", "m", b"{}", adapter="/a")
    tries = [retries.after(ModelMissingError(), job) for _ in range(MAX_REMEDIES + 2)]
    assert tries[0].job.reload_adapter and tries[-1] is None


def test_an_engine_with_a_limit_on_images_keeps_the_newest_and_teaches_nothing_else(retries):
    images = [{"type": "image_url", "image_url": {"url": name}} for name in "ab"]
    messages = [{"role": "user", "content": images}, {"role": "system", "content": "Late."}]
    refusal = ApiError(400, None, "At most 1 image(s) may be provided in one prompt.")
    again = retries.after(refusal, JOB.edited(messages=messages)).job.read("messages")["messages"]
    assert again[0]["content"][0]["type"] == "text" and again[0]["content"][1] == images[1]
    assert retries.quirks == ["old_images"]
