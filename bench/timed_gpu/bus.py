"""The bus between RAM and a timed GPU. vLLM's connector says what to copy, and we for how long."""

from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.outputs import KVConnectorOutput


class Copy(NamedTuple):
    """Blocks on their way over the bus."""

    ends: float
    job: int
    loads_for: str | None  # the request that waits for them; None if they go to RAM


class Bus:
    """Copies one job at a time in each direction, while the GPU goes on with its steps."""

    def __init__(self, block_seconds: float) -> None:
        self._block_seconds = block_seconds
        self._loads_end = self._stores_end = 0.0
        self._copies: list[Copy] = []

    def during_step(self, jobs: Any, begins: float, ends: float) -> Any:
        """Starts a step's jobs, and returns what vLLM's model runner would report at its end."""
        for number, job in jobs.load_jobs.items():
            seconds = len(job.dst_spec.block_ids) * self._block_seconds
            self._loads_end = max(self._loads_end, begins) + seconds
            self._copies.append(Copy(self._loads_end, number, job.req_id))
        for number, job in jobs.store_jobs.items():
            seconds = len(job.src_spec.block_ids) * self._block_seconds
            self._stores_end = max(self._stores_end, ends) + seconds
            self._copies.append(Copy(self._stores_end, number, None))
        done = [copy for copy in self._copies if copy.ends <= ends]
        self._copies = [copy for copy in self._copies if copy.ends > ends]
        return KVConnectorOutput(
            finished_recving={copy.loads_for for copy in done if copy.loads_for},
            kv_connector_worker_meta=OffloadingWorkerMetadata({copy.job: 1 for copy in done}),
        )
