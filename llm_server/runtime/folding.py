"""Decides when a problem is worth an alert. No I/O.

The start and the end of a problem are each reported once they have lasted for a while. If the
problem returns within FOLD_SECONDS of its alert, it is only counted, unless it then lasts for
STAYS_SECONDS.
"""

import math
from dataclasses import dataclass

FOLD_SECONDS = 600.0
STAYS_SECONDS = 60.0


@dataclass
class Trouble:
    """The history of one thing that can go wrong."""

    present: bool = False
    since: float = 0
    told: bool | None = None  # the last state that was told; None before the first
    told_at: float = -math.inf  # of its last beginning
    repeats: int = 0  # beginnings that were not told

    def note(self, present: bool, now: float, patience: float) -> int | None:
        """Records whether the problem is present, and decides whether to send an alert now.

        Returns None for no alert, and otherwise the number of unreported repeats to mention.
        `patience` is the seconds that a change must last before it is reported.
        """
        if present != self.present:
            self.repeats += self.present and not self.told and now - self.since >= patience
            self.present, self.since = present, now
        folding = now - self.told_at < FOLD_SECONDS
        if present == self.told:
            if present or folding or not self.repeats:
                return None
        elif now - self.since < (STAYS_SECONDS if present and folding else patience):
            return None
        repeats, self.repeats, self.told = self.repeats, 0, present
        if present or repeats:
            self.told_at = now
        return repeats
