"""What follows from each pair of a wanted and an observed state."""

from itertools import product

import pytest

from llm_server.launch.engines.lifecycle import Observed, Step, Trouble, Wanted, next_step, phase_of
from llm_server.policy.launch_status import Phase

AFTER = {Step.START: Observed.STARTING, Step.STOP: Observed.ENDING}
BY_ITSELF = {Observed.STARTING: Observed.SERVING, Observed.ENDING: Observed.ABSENT}


@pytest.mark.parametrize(("wanted", "observed"), [*product(Wanted, Observed)])
def test_the_steps_lead_to_what_is_wanted(wanted, observed):
    for _ in range(4):
        step = next_step(wanted, observed, has_work=False)
        observed = AFTER.get(step) or BY_ITSELF.get(observed, observed)
    if wanted is not Wanted.HANDING_OVER:
        assert observed is (Observed.SERVING if wanted is Wanted.RUNNING else Observed.ABSENT)
    assert (step is Step.FORGET) == (wanted is Wanted.GONE)


@pytest.mark.parametrize("wanted", Wanted)
def test_running_requests_may_finish_and_only_an_engine_that_stays_gets_new_ones(wanted):
    assert next_step(wanted, Observed.SERVING, has_work=True) is Step.NONE
    for observed, trouble in product(Observed, Trouble):
        stays = observed is Observed.SERVING and wanted in (Wanted.RUNNING, Wanted.HANDING_OVER)
        assert (phase_of(wanted, observed, trouble) is Phase.UP) == stays


def test_a_stop_hides_any_trouble_and_ends_only_with_its_process():
    for observed, trouble in product(Observed, Trouble):
        expected = Phase.STOPPED if observed is Observed.ABSENT else Phase.STOPPING
        assert phase_of(Wanted.STOPPED, observed, trouble) is expected
