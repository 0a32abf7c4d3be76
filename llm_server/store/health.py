"""What Redis says about itself."""

from llm_server.store.core import Store


def server_facts(store: Store) -> dict[str, str]:
    lines = store.call("INFO").decode(errors="replace").splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)
