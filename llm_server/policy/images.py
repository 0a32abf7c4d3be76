"""An image's pixels and tokens. A few kilobytes can decode to gigabytes in the engine."""

import base64
import io
import math
import re
from typing import NamedTuple

import imagesize

MAX_PIXELS = 64_000_000  # a phone's largest photo has 50 million
MAX_REQUEST_PIXELS = 256_000_000  # 120 screenshots
_HEADER_CHARACTERS = 4096, 1024 * 1024  # a JPEG's size comes after its thumbnail and colour profile
_MAX_READS = 500
_DENSEST = 10_000  # pixels in a byte; a blank PNG has about 8,000


class ImageRule(NamedTuple):
    """How many tokens a model makes of an image."""

    pixels_per_token: float
    most: int

    def tokens(self, data_url: str) -> int:
        return min(math.ceil(pixels_of(data_url) / self.pixels_per_token), self.most)


IMAGE_TOKENS = 1000
UNKNOWN_RULE = ImageRule(1e-9, IMAGE_TOKENS)
_RULES = {  # by a model's type or name, without its punctuation
    "qwen2.*vl": ImageRule(784, 16384),
    "qwen3": ImageRule(1024, 16384),
    "gemma3": ImageRule(1e-9, 260),
    "gemma4": ImageRule(1e-9, 282),
    "m(in)?istral|devstral|pixtral": ImageRule(784, 3080),
    "llama4": ImageRule(500, 2500),
}


def image_rule(model: str, most_pixels: int | None = None) -> ImageRule:
    """`most_pixels` is the size to which the engine scales larger images down."""
    name = re.sub(r"[\W_]", "", model.lower())
    rule = next((one for word, one in _RULES.items() if re.search(word, name)), UNKNOWN_RULE)
    if not most_pixels:
        return rule
    return rule._replace(most=min(rule.most, math.ceil(most_pixels / rule.pixels_per_token)))


class _Header(io.BytesIO):
    """The first bytes of an image, as a file that reports its end after _MAX_READS reads.

    This stops a crafted header from keeping the parser in a loop.
    """

    reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self.reads += 1
        return super().read(size) if self.reads <= _MAX_READS else b""


def pixels_of(data_url: str) -> int:
    """Returns an image's number of pixels, according to its header.

    If the header cannot be read, returns the most that a file of this size could hold, so that
    hiding the header does not get round the limit.
    """
    return _declared_pixels(data_url) or min(MAX_PIXELS, _DENSEST * len(data_url))


def _declared_pixels(data_url: str) -> int:
    start = data_url.index(",") + 1
    for length in _HEADER_CHARACTERS:
        try:
            header = base64.b64decode(
                data_url[start : start + length].replace("\n", "")[: length * 3 // 4] + "=="
            )
        except ValueError:
            return 0
        if header.startswith(b"<"):  # SVG, which no engine decodes
            return 0
        width, height = imagesize.get(_Header(header), exif_rotation=False)
        if width > 0 and height > 0:
            return int(width * height)
    return 0
