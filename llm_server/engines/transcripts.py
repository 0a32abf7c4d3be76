"""Completes a timed transcript from a plain one of the same recording. No I/O.

For times, vLLM has the model write them between pieces of text, and drops each piece whose end time
the model leaves out. A small model loses whole passages that way.
"""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import groupby

from llm_server.protocol.events import Json

SHORTEST_GAP_SECONDS = 0.5  # words that fill a shorter one join the piece before them
_WORDS_IN_A_PIECE, _WORDS_IN_A_PASSAGE, _COMPARED_CHARACTERS = 16, 3, 400
# Chinese, Japanese and Thai have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3000-\u9fff"
_WORD = re.compile(rf"\s*(?:[{_UNSPACED}]|[^\s{_UNSPACED}]+)")


def completed(timed: Json, plain_text: str) -> Json:
    """`timed` is a reply in `verbose_json`. Words that it lacks get the time between its pieces."""
    given, duration = timed.get("segments") or [], float(timed.get("duration") or 0)
    runs = [
        (number, [word for _, word in run])
        for number, run in groupby(_all_words(given, plain_text), key=lambda pair: pair[0])
    ]
    pieces: list[Json] = []
    last_number = None
    for place, (number, words) in enumerate(runs):
        if number is None:
            following = runs[place + 1][0] if place + 1 < len(runs) else None
            start = pieces[-1]["end"] if pieces else 0.0
            end = duration if following is None else given[following]["start"]
            if pieces and (following == last_number or end - start < SHORTEST_GAP_SECONDS):
                pieces[-1]["text"] += "".join(words)
            else:
                pieces += _spread(words, start, max(end, start))
        elif number == last_number:
            pieces[-1]["text"] += "".join(words)
        else:
            pieces.append(given[number] | {"text": "".join(words)})
            last_number = number
    return timed | {"segments": pieces, "text": "".join(piece["text"] for piece in pieces)}


def _all_words(segments: list[Json], plain_text: str) -> Iterator[tuple[int | None, str]]:
    """Each word of either transcript, with the number of its segment if it has one."""
    timed = [(at, word) for at, one in enumerate(segments) for word in _WORD.findall(one["text"])]
    numbers = [number for number, _ in timed]
    plain = _WORD.findall(f" {plain_text.strip()}")
    matcher = SequenceMatcher(None, [_bare(word) for _, word in timed], list(map(_bare, plain)))
    for kind, start, end, plain_start, plain_end in matcher.get_opcodes():
        own, others = timed[start:end], plain[plain_start:plain_end]
        if kind == "equal":
            yield from own
            continue
        cut = _longest_pause(segments, numbers, start, end)
        if len(others) > len(own):
            untimed = [None] * (len(others) - len(own))
            yield from zip([*numbers[start:cut], *untimed, *numbers[cut:end]], others, strict=True)
        elif _are_unlike([word for _, word in own], others):
            yield from (*timed[start:cut], *((None, word) for word in others), *timed[cut:end])
        else:
            yield from own


def _longest_pause(segments: list[Json], numbers: list[int], start: int, end: int) -> int:
    """Where missing words belong: before which timed word, from `start` to `end`.

    `numbers` has each timed word's segment. With no pause among them, it is after all of them.
    """

    def pause_before(word: int) -> float:
        if word == len(numbers) or (word and numbers[word - 1] == numbers[word]):
            return 0
        last_end = segments[numbers[word - 1]]["end"] if word else 0
        return float(segments[numbers[word]]["start"] - last_end)

    return max(range(end, start - 1, -1), key=pause_before)


def _are_unlike(words: list[str], others: list[str]) -> bool:
    """Whether they are two passages, and not two spellings of one."""
    if len(others) < _WORDS_IN_A_PASSAGE:
        return False
    text, other = (_bare("".join(one))[:_COMPARED_CHARACTERS] for one in (words, others))
    return SequenceMatcher(None, text, other, autojunk=False).ratio() < 1 / 2


def _bare(word: str) -> str:
    return re.sub(r"\W", "", word.casefold())


def _spread(words: list[str], start: float, end: float) -> Iterator[Json]:
    for first in range(0, len(words), _WORDS_IN_A_PIECE):
        last = min(first + _WORDS_IN_A_PIECE, len(words))
        times = [round(start + (end - start) * at / len(words), 2) for at in (first, last)]
        yield {"start": times[0], "end": times[1], "text": "".join(words[first:last])}
