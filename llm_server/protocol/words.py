"""Times, sizes and network faults in words for people."""

import math
from datetime import datetime


def duration_text(seconds: float) -> str:
    """A duration in words, such as "3 hours", always rounded up."""
    for size, unit in ((86400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds > 2 * size:
            return f"{math.ceil(seconds / size)} {unit}"
    return f"{math.ceil(seconds)} s"


def clock_text(moment: float) -> str:
    """In the host's time zone, such as "Thu 2030-01-31 08:00 CET"."""
    return datetime.fromtimestamp(moment).astimezone().strftime("%a %Y-%m-%d %H:%M %Z")


def size_text(size: int) -> str:
    """Such as "20 MiB" or "1 GB": in the unit in which it was most likely set."""
    for unit, name in ((10**9, "GB"), (2**30, "GiB"), (10**6, "MB"), (2**20, "MiB"), (1024, "KiB")):
        if size >= unit and size % unit == 0:
            return f"{size // unit:,} {name}"
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size:,} bytes"


def fault_text(error: Exception) -> str:
    """Why another server's answer is of no use. The error's own text could hold a secret."""
    kind = type(error).__name__
    if "Timeout" in kind:
        return "it took too long"
    if "SSL" in kind:
        return "its certificate is not trusted"
    return "it cannot be reached" if "Connection" in kind else "its answer was not understood"
