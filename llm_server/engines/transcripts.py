"""Completes a timed transcript from a plain one of the same recording. No I/O.

For times, vLLM has the model write them between pieces of text, and drops each piece whose end time
the model leaves out. A small model loses whole passages that way.
"""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import groupby, zip_longest

from llm_server.protocol.events import Json

SHORTEST_GAP_SECONDS = 0.5  # words that fill a shorter one join the piece before them
_WORDS_IN_A_PIECE = 16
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
    plain = _WORD.findall(f" {plain_text.strip()}")
    matcher = SequenceMatcher(None, [_bare(word) for _, word in timed], list(map(_bare, plain)))
    for _, start, end, plain_start, plain_end in matcher.get_opcodes():
        own, others = timed[start:end], plain[plain_start:plain_end]
        if len(others) <= len(own):
            yield from own
        else:
            yield from ((pair and pair[0], word) for pair, word in zip_longest(own, others))


def _bare(word: str) -> str:
    return re.sub(r"\W", "", word.casefold())


def _spread(words: list[str], start: float, end: float) -> Iterator[Json]:
    for first in range(0, len(words), _WORDS_IN_A_PIECE):
        last = min(first + _WORDS_IN_A_PIECE, len(words))
        times = [round(start + (end - start) * at / len(words), 2) for at in (first, last)]
        yield {"start": times[0], "end": times[1], "text": "".join(words[first:last])}
