"""Answers "more RAM, or another GPU?" from the history."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import mean

from llm_server.config.settings import GIB
from llm_server.policy.engine_card import EngineCard
from llm_server.policy.history import Counts, quantile, total
from llm_server.policy.shortage import Short, gains
from llm_server.protocol.events import Json
from llm_server.protocol.words import duration_text
from llm_server.store.history import History
from llm_server.store.registry import Registry

_SAVED_REREADS = 0.9  # the advised cache would have saved this share of them
_HEADROOM = 1.25  # with a larger cache, more conversations are active at a time
_WORTH_A_REMARK, _FEWEST_SECONDS = 0.2, 20  # of requests' time, or of the GPU's


class CapacityReport:
    """The operation `capacity`: for each model, what was short and what would have helped."""

    def __init__(self, history: History, registry: Registry) -> None:
        self._history = history
        self._registry = registry

    def rows(self, days: int = 7) -> list[Json]:
        present, by_model = self._history.present_hour(), defaultdict[str, list[Counts]](list)
        for _, hour in self._history.between(present - 24 * days + 1, present):
            for model, counts in hour.items():
                if counts.get("requests"):
                    by_model[model].append(counts)
        cards = [card for card in self._registry.read()[0] if not card.run_by]
        rows = [
            advice(model, hours, [card for card in cards if model in card.models])
            for model, hours in sorted(by_model.items())
        ]
        return sorted(rows, key=lambda row: -row["hours"])


def advice(model: str, hours: Sequence[Counts], engines: Sequence[EngineCard]) -> Json:
    """`hours` are those in which the model was used."""
    found = [(counts, gains(counts, max(len(engines), 1))) for counts in hours]
    # An hour is put down to its cheapest remedy, and the model to the remedy with the most hours.
    firsts = Counter(next(iter(gain)) for _, gain in found if gain)
    row: Json = {"model": model, "short": None, "hours": 0, "hours_in_use": len(hours)}
    row |= {"gain": None, "cache_tokens": None}
    if not firsts:
        said = [f"{model}: nothing was short in the {_hours(len(hours))} in which it was used."]
        return row | {"text": " ".join([*said, *_remarks(_summed(hours))])}
    said = []
    for short, _ in firsts.most_common():
        own = [(counts, gain) for counts, gain in found if next(iter(gain), None) is short]
        sums, factor = _summed([counts for counts, _ in own]), mean(one[short] for _, one in own)
        tokens = _cache_to_have(sums) if short is Short.RAM else None
        if not said:
            row |= {"short": short, "hours": len(own), "gain": round(factor, 2)}
            row |= {"cache_tokens": tokens}
        when = f"in {len(own)} of the {_hours(len(hours))} in which it was used"
        what, remedy = _words(short, sums, tokens, engines)
        said.append(f"{what.format(when=when)} {remedy} would have got {_more(factor)} done then.")
        with_a_card = mean(one.get(Short.GPU, 1) for _, one in own)
        if short is not Short.GPU and with_a_card > factor:
            said.append(f"Another GPU would have got {_more(with_a_card)} done.")
    return row | {"text": " ".join([f"{model}:", *said, *_remarks(_summed(hours))])}


def _words(
    short: Short, sums: Counts, tokens: int | None, engines: Sequence[EngineCard]
) -> tuple[str, str]:
    """What was short, and its remedy."""
    if short is Short.SLOTS:
        what = "Slots were short {when}: requests waited for one while the GPU had time."
        return what, "A higher `slots` for its engine, which costs nothing,"
    if short is Short.GPU:
        what = "GPU time was short {when}: requests waited, or slowed each other down."
        more_ram = "" if total("lost", sums) else " More RAM would not have helped."
        return what + more_ram, "Another GPU for this model"
    part = total("lost", sums) / total("gpu", sums)
    what = (
        f"RAM was short {{when}}: {part:.0%} of its GPU time went to reading conversations again."
    )
    return what, f"A `ram_cache` of {_cache_size(tokens or 0, engines)}"


def _cache_to_have(sums: Counts) -> int:
    return round(_HEADROOM * (quantile("lost", sums, _SAVED_REREADS) or 0))


def _cache_size(tokens: int, engines: Sequence[EngineCard]) -> str:
    words = f"{round(tokens, -4) or tokens:,} tokens"
    if each := max((one.launch.token_bytes for one in engines if one.launch), default=0):
        return f"{math.ceil(tokens * each / GIB)}GiB, for {words},"
    present = max((one.conversation_tokens for one in engines), default=0)
    return f"{words}, where it has {present:,} now," if present else words


def _remarks(sums: Counts) -> list[str]:
    """What took time although no hardware for this model was short."""
    time = total("wait", sums) + sums.get("reading", 0) + sums.get("writing", 0)
    remarks = [
        (
            sums.get("lost_with_room", 0),
            total("gpu", sums),
            "Conversations were read again for {} although the cache had room. Its engine may have "
            "been restarted, or have prefix caching off.",
        ),
        (
            sums.get("wait:own_limit", 0),
            time,
            "Requests waited for {} because of their own tier's `concurrent`.",
        ),
        (
            sums.get("wait:loading", 0),
            time,
            "Requests waited for {} for the model to load. With memory of its own, they would not.",
        ),
    ]
    return [
        text.format(duration_text(seconds))
        for seconds, whole, text in remarks
        if seconds > max(_WORTH_A_REMARK * whole, _FEWEST_SECONDS)
    ]


def _summed(hours: Sequence[Counts]) -> Counts:
    sums = defaultdict[str, float](float)
    for counts in hours:
        for name, amount in counts.items():
            sums[name] += amount
    return sums


def _more(factor: float) -> str:
    if factor >= 1.95:
        return f"about {factor:.2g} times as much"
    return f"about {5 * round(20 * (factor - 1))}% more"


def _hours(count: int) -> str:
    return f"{count} hours" if count != 1 else "1 hour"
