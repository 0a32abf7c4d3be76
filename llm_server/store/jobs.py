"""Jobs on their way to a worker on another host."""

from llm_server.store.core import Store


def offer_job(store: Store, job_id: str, worker: str, engine: str, job: bytes) -> bool:
    """Offers a job to a worker process. Returns False if that worker is not listening."""
    return bool(
        store.run("offer_job", {"id": job_id, "worker": worker, "engine": engine}, job)["heard"]
    )


def take_job(store: Store, job_id: str) -> bytes | None:
    job, _ = store.call_all((command, f"{store.prefix}job:{job_id}") for command in ("GET", "DEL"))
    return bytes(job) if job else None
