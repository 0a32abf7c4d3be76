"""Files and names as people save and type them."""

import codecs
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from typing import BinaryIO

NAME_RULE = "must be 1 to 128 printable characters"
# Persian and Indic names need a half-space, or a joiner, between two of their letters.
_JOINER = re.compile("(?<=[\u0600-\u0dff])[\u200c\u200d](?=[\u0600-\u0dff])")


# Stands for bytes that cannot be read. No decoder gives half of a surrogate pair otherwise.
_UNREADABLE = "\udc80"
codecs.register_error("mark", lambda error: (_UNREADABLE, getattr(error, "end", 0)))


class NotTextError(ValueError):
    """A line of a file is not text in the file's encoding."""

    def __init__(self, line: int) -> None:
        super().__init__(f"line {line} is not UTF-8")
        self.line = line


def text_lines(file: BinaryIO, encoding: str | None = None, longest: int = -1) -> Iterator[str]:
    """How every file becomes text. With no `encoding`, it is UTF-8, UTF-16 or UTF-32.

    Each line ends in a line feed, however it was saved. One that is too long comes in pieces.
    """
    encoding = encoding or json.detect_encoding(file.read(4))
    file.seek(0)
    with io.TextIOWrapper(file, encoding, errors="mark") as text:
        number = 1
        while line := text.readline(longest):
            if _UNREADABLE in line:
                raise NotTextError(number)
            number += line.endswith("\n")
            yield line


def decode(raw: bytes, encoding: str | None = None) -> str:
    return "".join(text_lines(io.BytesIO(raw), encoding))


def for_search(text: str) -> str:
    """Without case and accents, so that "jose" finds "José"."""
    letters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(one for one in letters if unicodedata.category(one) not in ("Mn", "Cf"))


def tidy_name(text: str) -> str | None:
    """A user's name in its one form; None if it breaks NAME_RULE."""
    name = " ".join(unicodedata.normalize("NFC", text).split())
    return name if _JOINER.sub("", name).isprintable() and 0 < len(name) <= 128 else None
