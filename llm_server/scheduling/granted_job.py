"""Fits a job to the engine and the priority that it was granted."""

from dataclasses import replace

from llm_server.policy.field_quirks import with_known_changes
from llm_server.policy.plan import Plan
from llm_server.protocol.job import Job
from llm_server.store.queue import Grant

BULKY_BYTES = 300_000


def granted_job(job: Job, plan: Plan, grant: Grant, is_row: bool, is_borrowed: bool) -> Job:
    if len(plan.model.engines) > 1:  # what all of them refuse is left out already
        known = (
            one.quirks.get(job.model, ()) for one in plan.model.engines if one.id == grant.engine
        )
        job = with_known_changes(job, next(known, ()), plan.changes)
    can_stream = job.operation.generates and plan.model.abilities.streams
    stream = job.stream or (can_stream and _needs_stream(plan, grant, is_row, is_borrowed))
    if stream == job.stream and grant.priority is None:
        return job
    return replace(job, stream=stream, priority=grant.priority, skips_ram=grant.skips_ram)


def _needs_stream(plan: Plan, grant: Grant, is_row: bool, is_borrowed: bool) -> bool:
    """Whether we ask the engine for a stream, although the client did not."""
    if plan.bulk_bytes > BULKY_BYTES:  # a large reply is best read in pieces
        return True
    if is_borrowed:  # or we could not tell slow from stuck
        return True
    # A batch's row is billed only when it is whole, and hundreds of streams would keep vLLM's one
    # API process busy for nothing.
    if is_row and grant.paced:
        return False
    # A request that the pacer may pause is billed by the tokens that we saw, and not by its time.
    may_be_paused = grant.paced and bool(grant.priority)
    return grant.reports_first_token or may_be_paused
