"""What was short in one hour of one model, and how much more would have got done without that.

People and agents send their next request when the last has ended. So the time from one request to
the next is a *cycle* of a pause, a wait and a run, and what shortens it gets as much more done.
docs/benchmarks.md says how well these estimates hold.
"""

from enum import StrEnum

from llm_server.policy.history import Counts, active_minutes, total, under

FEWEST_SECONDS_SAVED = 20  # in an hour
FULL_GPU = 0.8  # the priced time of a busy GPU's work, as a share of the time on the clock
_OPERATORS_OWN = ("own_limit", "loading")  # waits that no hardware for this model would shorten


class Short(StrEnum):
    """What can be short, with the cheapest remedy first."""

    SLOTS = "slots"
    RAM = "ram"
    GPU = "gpu"


# A remedy that gets less done than this many times as much is not named. Slots cost nothing.
WORTH_IT = {Short.SLOTS: 1.05, Short.RAM: 1.2, Short.GPU: 1.2}


def gains(counts: Counts, engines: int = 1) -> dict[Short, float]:
    """How many times as much each remedy would have got done, if that is worth it."""
    waits, lost = under("wait", counts), total("lost", counts)
    running = counts.get("reading", 0) + counts.get("writing", 0)
    cycle = counts.get("pause", 0) + sum(waits.values()) + running
    queued = sum(seconds for cause, seconds in waits.items() if cause not in _OPERATORS_OWN)
    # The idle lane takes only what is left, so its work does not make a GPU short.
    gpu = counts.get("gpu:light", 0) + counts.get("gpu:heavy", 0)
    if not (gpu and cycle):
        return {}
    busy = gpu / (60 * max(active_minutes(counts), 1) * engines)
    # Requests slow each other down, so with their load spread over one more card, they run faster.
    faster = running * min(busy, 1) / (engines + 1)
    # For each remedy: the seconds that it takes out of the cycles, and the most that GPUs allow.
    remedies = {
        Short.SLOTS: (waits.get("slots", 0), FULL_GPU / busy),
        Short.RAM: (queued + lost if lost else 0, gpu / max(gpu - lost, gpu / 10)),
        Short.GPU: (queued + faster, (engines + 1) / engines),
    }
    found = {
        short: min(cycle / max(cycle - saved, cycle / 10), most)
        for short, (saved, most) in remedies.items()
        if saved >= FEWEST_SECONDS_SAVED
    }
    return {short: gain for short, gain in found.items() if gain >= WORTH_IT[short]}
