"""A GPU, and an engine's place on GPUs. All sizes are in bytes."""

from collections.abc import Sequence

import msgspec

from llm_server.config.settings import GIB


class Program(msgspec.Struct, frozen=True):
    """A process that holds memory on a GPU."""

    pid: int
    name: str = ""  # empty where the system hides it from us
    user: str = ""
    memory: int | None = None
    group: int | None = None  # its process group, by which we know our own engines

    def __str__(self) -> str:
        who = f"{self.name or 'a program'} (pid {self.pid}{self.user and f' of {self.user}'})"
        return f"{who} with {in_gib(self.memory)}" if self.memory else who


class Gpu(msgspec.Struct, frozen=True):
    """One card. Its number is the one that nvidia-smi shows."""

    index: int
    total: int  # for our engines
    name: str = ""
    uuid: str = ""
    free: int | None = None  # None where only the config tells of the card
    programs: Sequence[Program] = ()
    real_total: int | None = None  # as the driver tells, if the config gives a size too


class Place(msgspec.Struct, frozen=True):
    """The cards that an engine runs on, and the memory that it may take on each."""

    gpus: tuple[int, ...]
    memory: int

    def meets(self, other: "Place | None") -> bool:
        """Whether the two have a card in common."""
        return bool(other and set(self.gpus) & set(other.gpus))


def in_gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB"


def cards_text(indexes: Sequence[int]) -> str:
    """Such as "card 1", or "cards 0 and 1"."""
    *others, last = map(str, indexes)
    return f"cards {', '.join(others)} and {last}" if others else f"card {last}"
