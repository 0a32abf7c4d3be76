"""A request's calls to engines, and which of them its user pays for. No I/O."""

from dataclasses import replace

from llm_server.engines.control import ClientGoneError, EngineFaultError
from llm_server.protocol.errors import ApiError
from llm_server.scheduling.billing import EngineCall
from llm_server.store.queue import Ending


class Calls:
    """The calls of one request to one model. Each slice of a list is one, and so is a retry."""

    def __init__(self, is_stream: bool) -> None:
        self._is_stream = is_stream
        self.running: EngineCall | None = None
        self.finished: list[EngineCall] = []
        self._wasted: list[EngineCall] = []  # they gave no answer, but an engine worked on them

    @property
    def delivered(self) -> list[EngineCall]:
        """The slices that the client has in full, whatever happens to the rest."""
        return self.finished if self._is_stream else []

    def finish(self, is_last: bool, is_billed: bool) -> None:
        call, self.running = self.running, None
        if call and is_billed:
            self.finished.append(call if is_last and not self.finished else _copy(call))

    def drop(self, was_stopped: bool) -> None:
        """The running call has failed, or we have stopped it."""
        self._wasted += self._unanswered(was_stopped)
        self.running = None

    def worked_on(self, was_stopped: bool) -> list[EngineCall]:
        """All that a provider charges for, which includes those that the member is spared."""
        return [*self._wasted, *self.finished, *self._unanswered(was_stopped)]

    def ending(
        self, error: Exception | None, fault: EngineFaultError | None, uses_model: bool
    ) -> tuple[Ending, list[EngineCall]]:
        """How the request ended, and the calls that its user pays for."""
        running = [self.running] if self.running and uses_model else []
        if error is None:
            return "done", self.finished
        if isinstance(error, ClientGoneError):
            if running and running[0].usage.stalled:
                return "aborted" if self.finished else "failed", self.finished
            return "aborted", self.finished + running
        if isinstance(error, ApiError) and error.status < 500:
            paid = self.finished + [call for call in running if call.usage.completion]
            return "aborted" if paid else "refused", paid
        if self.delivered:
            return "aborted", self.delivered
        # A request that fails on a healthy engine still pays for its slot time in fair order.
        return "refused" if fault and fault.engine_is_well else "failed", []

    def _unanswered(self, was_stopped: bool) -> list[EngineCall]:
        call = self.running
        return [_copy(call)] if call and (call.usage.completion or was_stopped) else []


def _copy(call: EngineCall) -> EngineCall:
    """The request's next call uses the same Usage again."""
    return replace(call, usage=replace(call.usage))
