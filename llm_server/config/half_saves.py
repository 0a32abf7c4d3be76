"""Tells a config file that is only partly written. Its first half is often a valid config."""

import fcntl
import math
import signal
import time
from contextlib import suppress
from pathlib import Path

# How long after its last change a file that is open for writing counts as unfinished. There is a
# limit because some network file systems report every file as open.
OPEN_FILE_SECONDS = 60.0
LOST_END_SECONDS = 5.0


def seconds_to_rest(path: Path, last_good: bytes) -> float:
    """How long the file must stay as it is before we take it for whole."""
    if is_being_written(path):
        return math.inf
    with suppress(OSError), path.open("rb") as file:
        if _lost_its_end(file.read(len(last_good)), last_good):
            return LOST_END_SECONDS
    return 0


def is_cut_off(text: bytes, last_good: bytes) -> bool:
    """As by a full disk: it stops in the middle of a line, before the end that it had."""
    last_line = text.rpartition(b"\n")[2].strip()
    whole_lines = [line.strip() for line in last_good.splitlines()]
    return bool(last_line) and last_line not in whole_lines and _lost_its_end(text, last_good)


def _lost_its_end(text: bytes, last_good: bytes) -> bool:
    old, new = last_good.strip().splitlines(), text.strip().splitlines()
    shorter = len(new) < len(old) or last_good.startswith(text)
    return len(text) < len(last_good.strip()) and shorter and new[-1:] != old[-1:]


def is_being_written(path: Path) -> bool:
    """Returns whether another program seems to be writing the file.

    The test is to ask for a read lease, which Linux refuses while the file is open for writing.
    Only the file's owner may ask for one, so for anyone else this returns False.
    """
    try:
        with path.open("rb") as file:
            # A writer who comes while we hold the lease sends us a signal; this one does no harm.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return time.time() - path.stat().st_mtime < OPEN_FILE_SECONDS
    except (OSError, AttributeError):
        pass
    return False
