"""Files and names as people save and type them."""

import codecs
import unicodedata

NAME_RULE = "must be 1 to 128 printable characters"


class NotTextError(ValueError):
    def __init__(self, line: int) -> None:
        self.line = line


def decode(raw: bytes) -> str:
    """UTF-8, or UTF-16 with its byte order mark."""
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return raw.decode("utf-16" if wide else "utf-8").removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise NotTextError(raw.count(b"\n", 0, error.start) + 1) from None


def tidy_name(text: str) -> str | None:
    """A user's name in its one form; None if it breaks NAME_RULE."""
    name = " ".join(unicodedata.normalize("NFC", text).split())
    return name if name.isprintable() and 0 < len(name) <= 128 else None
