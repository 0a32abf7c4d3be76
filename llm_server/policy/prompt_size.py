"""What limits and the scheduler know of a prompt in place of its text: a size, and hashes."""

import re
import string
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from hashlib import sha256
from itertools import accumulate, pairwise
from operator import mul
from typing import Self

import orjson

from llm_server.policy.costs import HASH_LENGTH, PREFIX_GROWTH
from llm_server.policy.images import UNKNOWN_RULE, ImageRule
from llm_server.policy.quirks import images_in
from llm_server.protocol.events import Json

BYTES_PER_TOKEN = 4
FIRST_PREFIX_BYTES = 1024

_PREFIX_ENDS = list(accumulate([FIRST_PREFIX_BYTES] + [PREFIX_GROWTH] * 500, mul))  # up to 2 GB
_PIECES = [slice(int(start), int(end)) for start, end in pairwise([0, *_PREFIX_ENDS])]
_KEPT_OF_DIGEST = slice(HASH_LENGTH // 2)
_PROSE = f"{string.ascii_letters} ".encode()
# Past this many bytes, only a sample of a text is looked at. Its step is a prime, so that it does
# not fall in with the width of a table.
_READ_WHOLE, _SAMPLE_STEP = 32 * 1024, 13
_IMAGE_DATA = re.compile(rb'"image_url":{"url":"data:[^"]*')


@dataclass(slots=True)
class PromptSizes:
    """Two estimates of the tokens in each of a request's prompts."""

    by_bytes: list[int] = field(default_factory=list)  # as limits are documented to count
    likely: list[int] = field(default_factory=list)  # as the scheduler counts
    exact: bool = False  # the prompts are token ids
    text: bytes = b""  # of a single prompt, for its prefix hashes

    @classmethod
    def of_prompts(cls, prompts: list[str] | list[list[int]], suffix: bytes) -> Self:
        sizes = cls(exact=not isinstance(prompts[0], str))
        for prompt in prompts:
            text = prompt.encode() if isinstance(prompt, str) else b""
            sizes.by_bytes.append(len(prompt) if sizes.exact else tokens_by_bytes(len(text)))
            sizes.likely.append(len(prompt) if sizes.exact else likely_tokens(text))
        sizes.by_bytes[0] += tokens_by_bytes(len(suffix))
        sizes.likely[0] += likely_tokens(suffix)
        if len(prompts) == 1:
            sizes.text = text or orjson.dumps(prompts[0])
        return sizes

    @classmethod
    def of_chat(cls, fields: Json, rule: ImageRule = UNKNOWN_RULE) -> Self:
        # The messages come last, since they are what grows from turn to turn.
        text = orjson.dumps([fields.get("tools"), fields.get("documents"), fields["messages"]])
        has_parts = any(isinstance(one["content"], list) for one in fields["messages"])
        words, images = _IMAGE_DATA.subn(b"", text) if has_parts else (text, 0)
        parts = images_in(fields["messages"]) if images else ()
        of_images = sum(rule.tokens(part["image_url"]["url"]) for part in parts)
        return cls(
            by_bytes=[tokens_by_bytes(len(words)) + of_images],
            likely=[likely_tokens(words) + of_images],
            text=text,
        )

    def pooled(self, query: bytes, most: int | None, least: int = 0) -> Self:
        """For embeddings and ranking: a query is read with each input, and nothing past `most`."""

        def as_read(sizes: list[int], more: int) -> list[int]:
            return [max(least, min(size + more, most or size + more)) for size in sizes]

        return replace(
            self,
            by_bytes=as_read(self.by_bytes, tokens_by_bytes(len(query))),
            likely=as_read(self.likely, likely_tokens(query)),
        )


def tokens_by_bytes(size: int) -> int:
    return -(-size // BYTES_PER_TOKEN)


def likely_tokens(text: bytes) -> int:
    """Prose has four bytes a token. Digits, signs and other scripts have far fewer."""
    start, rest = text[:_READ_WHOLE], text[_READ_WHOLE::_SAMPLE_STEP]
    return (len(text) + _extra_bytes(start) + _SAMPLE_STEP * _extra_bytes(rest) + 3) // 4


def _extra_bytes(text: bytes) -> int:
    """How many more bytes of prose would have as many tokens."""
    dense = text.translate(None, _PROSE)
    digits = len(dense) - len(dense.translate(None, string.digits.encode()))
    return len(dense) + 2 * digits


def prefix_hashes(text: bytes, seed: bytes) -> str:
    """Hashes of ever longer starts of `text`. Prompts that start alike have the same first hashes.

    `seed` holds all else that shapes the prompt, and a secret, so the hashes give nothing away.
    """
    running, view, digests = sha256(seed), memoryview(text), b""
    for piece in _PIECES[: bisect_right(_PREFIX_ENDS, len(text)) or bool(text)]:
        running.update(view[piece])
        digests += running.digest()[_KEPT_OF_DIGEST]
    return digests.hex()
