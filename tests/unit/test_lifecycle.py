"""Walks the table of a launched engine's life."""

import re

import pytest

from llm_server.launch.engines.lifecycle import TRANSITIONS, Event, after, first_phase
from llm_server.policy.launch_status import Phase
from tests.support.processes import ROOT

STORIES = {
    "a crash": "loading ANSWERED up DIED loading START_FAILED failed ANSWERED up",
    "a swap": "asleep WANTED loading ANSWERED up TURN_ENDED yielding EMPTIED asleep",
    "a swap that is called off": "up TURN_ENDED yielding TURN_RESUMED up",
    "a crash on demand": "up DIED_ON_DEMAND asleep WANTED loading START_FAILED failed",
    "another try on demand": "failed WANTED failed PAUSE_ENDED asleep",
    "a crash while yielding": "yielding DIED_ON_DEMAND asleep",
    "the same, after an edit took it out of its group": "yielding DIED loading",
    "two that were loading in one group": "loading EMPTIED asleep",
    "an edit that fails": "loading START_FAILED failed EDIT_FAILED loading SUCCEEDED leaving",
    "the old one then": "up SUCCEEDED leaving BROUGHT_BACK loading",
    "a removal": "asleep SUCCEEDED leaving WANTED leaving",
    "a removal while yielding": "yielding SUCCEEDED leaving ANSWERED leaving",
    "a removal after a failure": "failed SUCCEEDED leaving",
}


def steps(story):
    words = story.split()
    phases, events = list(map(Phase, words[::2])), [Event[word] for word in words[1::2]]
    return list(zip(phases, events, phases[1:], strict=False))


@pytest.mark.parametrize("name", STORIES)
def test_each_story_goes_as_told(name):
    for phase, event, expected in steps(STORIES[name]):
        assert after(phase, event) is expected


def test_the_stories_take_every_transition():
    told = {(phase, event) for story in STORIES.values() for phase, event, _ in steps(story)}
    assert {(phase, event) for phase in Phase for event in TRANSITIONS[phase]} <= told


@pytest.mark.parametrize("start", [*Phase])
def test_no_phase_is_a_trap(start):
    reached = [start]
    for phase in reached:
        reached += {after(phase, event) for event in Event} - set(reached)
    assert set(reached) == set(Phase)


def test_only_an_engine_on_demand_begins_asleep():
    assert (first_phase(True), first_phase(False)) == (Phase.ASLEEP, Phase.LOADING)


def test_nothing_else_sets_a_phase():
    source = "".join(path.read_text() for path in (ROOT / "llm_server/launch").rglob("*.py"))
    assert re.findall(r"\.phase(?:, [\w.]+)* = (.*)", source) == ["after(self.phase, event)"]
