"""Says why an engine fits on no card: the sum, and what to change."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from llm_server.gpus.gpu import Gpu, cards_text, in_gib
from llm_server.gpus.needs import SHARE_FLAG, Need, kept_free

_SMALLER = "take a quantized or smaller model"


def why_refused(need: Need, others: Sequence[Need], gpus: Sequence[Gpu]) -> str:
    """`others` are the engines that do fit."""
    cards = {gpu.index: gpu for gpu in gpus}
    name, have = f"The engine {need.name}", f"there {'are' if len(gpus) != 1 else 'is'} only"
    have = f"{have} {cards_text(list(cards))}" if gpus else "there is none"
    if unknown := [index for index in need.gpus or () if index not in cards]:
        return f"{name} asks for {cards_text(unknown)}, and {have}. Give it other cards."
    if (need.width or 1) > len(gpus):
        return f"{name} asks for {need.width or 1} cards, and {have}. Spread it over fewer."
    own = [cards[index] for index in need.gpus or cards]
    width = need.width or len(own)
    largest = sorted(own, key=lambda gpu: gpu.total)[-width:]
    least, given = need.least(width), need.fixed_on(largest[0])
    least += kept_free(1) if need.is_estimated else 0
    each = f" on each of {width} cards" if width > 1 else ""
    needs = f"{name} needs {in_gib(least)}{each}, for {in_gib(need.size.weights)} of weights"
    if given is not None and given < least:
        setting = SHARE_FLAG if need.share else "`launch.gpu_memory`"
        return f"{needs}, and its {setting} gives it {in_gib(given)}. Raise that, or {_SMALLER}."
    if given is None and least > largest[0].total:
        shorter = "lower its --max-model-len, " if need.context else ""
        more = "give it more cards" if width < len(gpus) else "add a card"
        room = in_gib(largest[0].total)
        return f"{needs}, and a card has {room}. To mend that, {shorter}{more}, or {_SMALLER}."
    rivals = [one for one in others if not one.gpus or any(gpu.index in one.gpus for gpu in own)]
    return f"{name} does not fit{_sum([*rivals, need], own)}"


def _sum(needs: Sequence[Need], gpus: Sequence[Gpu]) -> str:
    rooms = defaultdict[str, list[tuple[int, str]]](list)
    largest = max(gpus, key=lambda gpu: gpu.total)
    for need in needs:
        widths = (one for one in range(1, len(gpus) + 1) if need.least(one) <= largest.total)
        width = need.width or next(widths, 1)
        here = sum(gpu.index in need.gpus for gpu in gpus) if need.gpus else width
        memory = here * (need.fixed_on(largest) or need.least(width))
        share = f" (a share of {need.share:g})" if need.share else ""
        room = need.swap_group or ("on demand" if need.on_demand else need.name)
        rooms[room].append((memory, f"{need.name} {in_gib(memory)}{share}"))
    parts = [max(room) for room in rooms.values()]
    if any(need.is_estimated for need in needs):
        spare = kept_free(len(rooms)) + kept_free(0) * (len(gpus) - 1)
        parts.append((spare, f"{in_gib(spare)} kept free"))
    total, capacity = sum(memory for memory, _ in parts), sum(gpu.total for gpu in gpus)
    where = cards_text([gpu.index for gpu in gpus])
    text = f" on {where}: {' + '.join(words for _, words in parts)} = {in_gib(total)}"
    text += f", of {in_gib(capacity)}"
    if total <= capacity:
        text += ", which cannot be divided among the cards"
    is_set = any(need.share or need.memory or need.gpus for need in needs)
    change = "change or remove the cards, shares and memory that you have set, " if is_set else ""
    return f"{text}. To mend that, {change}give two or more `on_demand: true`, or {_SMALLER}."


def overbooked_shares(needs: Sequence[Need]) -> Iterator[str]:
    """What can be said with no knowledge of the cards. An engine then takes the first ones."""
    by_card = defaultdict[int, dict[str, tuple[float, str]]](dict)
    for need in needs:
        for index in need.gpus or range(need.width or 1):
            room = need.swap_group or need.name
            claim = need.share or 0, need.name
            by_card[index][room] = max(claim, by_card[index].get(room, claim))
    for index, rooms in by_card.items():
        if (total := sum(share for share, _ in rooms.values())) > 1 + 1e-9:
            parts = " + ".join(f"{name} {share:g}" for share, name in rooms.values() if share)
            yield (
                f"The shares of card {index} are {parts} = {total:g}, which is more than 1. "
                f"Lower a {SHARE_FLAG}, or list the cards in `gpus:` and leave the shares to us."
            )
