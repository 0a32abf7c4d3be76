"""What the doctor reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """One line of the doctor's report."""

    level: str  # ok, warn or FAIL
    text: str
    remedy: str = ""


def judge(good: object, fine: str, level: str, trouble: str, remedy: str) -> Finding:
    return Finding("ok", fine) if good else Finding(level, trouble, remedy)
