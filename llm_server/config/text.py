"""Files and names as people save and type them."""

import json
import re
import unicodedata

NAME_RULE = "must be 1 to 128 printable characters"
# Persian and Indic names need a half-space, or a joiner, between two of their letters.
_JOINER = re.compile("(?<=[\u0600-\u0dff])[\u200c\u200d](?=[\u0600-\u0dff])")


class NotTextError(ValueError):
    """A file's bytes are not Unicode text, from this line on."""

    def __init__(self, line: int) -> None:
        self.line = line


def decode(raw: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with a byte order mark or without."""
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise NotTextError(error.object.count(b"\n", 0, error.start) + 1) from None


def for_search(text: str) -> str:
    """Without case and accents, so that "jose" finds "José"."""
    letters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(one for one in letters if unicodedata.category(one) not in ("Mn", "Cf"))


def tidy_name(text: str) -> str | None:
    """A user's name in its one form; None if it breaks NAME_RULE."""
    name = " ".join(unicodedata.normalize("NFC", text).split())
    return name if _JOINER.sub("", name).isprintable() and 0 < len(name) <= 128 else None
