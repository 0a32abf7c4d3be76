"""Unpacks a compressed request body, up to a size."""

import zlib
from collections.abc import Callable

import zstandard

_ZSTD_WINDOW = 32 * 1024 * 1024  # the memory that one stream may ask for


def _inflate(raw: bytes, most: int) -> tuple[bytes, bool]:
    """At most `most` bytes, and whether they were the whole of one stream."""
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        return inflater.decompress(raw, most), inflater.eof and not inflater.unused_data
    except zlib.error:
        return b"", False


def _unzstd(raw: bytes, most: int) -> tuple[bytes, bool]:
    """A stream that is cut off gives JSON that is cut off, which the parser then names."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW)
    try:
        plain = decompressor.stream_reader(raw, read_across_frames=True).read(most)
    except zstandard.ZstdError:
        return b"", False
    return plain, bool(plain)


# By Content-Encoding.
UNPACKERS: dict[str, Callable[[bytes, int], tuple[bytes, bool]]] = {
    **dict.fromkeys(("gzip", "x-gzip", "deflate"), _inflate),
    "zstd": _unzstd,
}
