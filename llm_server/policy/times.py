"""Times in words for people."""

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
