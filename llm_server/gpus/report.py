"""What a supervisor tells the other processes about its host's cards."""

from collections.abc import Mapping, Sequence

import msgspec

from llm_server.gpus.gpu import Gpu, Place


class GpuReport(msgspec.Struct, frozen=True):
    """One host's cards, and who is on them."""

    host: str
    at: float  # seconds since 1970
    gpus: Sequence[Gpu]  # without our own engines among their programs
    engines: Mapping[str, Place] = {}  # those that have a process
