"""A platform plugin that lets vLLM's official source start on a timed GPU, with no kernels."""

from typing import Any

from vllm.platforms.cpu import CpuPlatform


class TimedPlatform(CpuPlatform):  # type: ignore[misc]
    """The CPU's platform, less its demands on the host."""

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        pass
