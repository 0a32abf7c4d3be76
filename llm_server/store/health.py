"""What Redis says about itself."""

from llm_server.store.core import Store


def server_facts(store: Store) -> dict[str, str]:
    lines = store.call("INFO").decode(errors="replace").splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)


def check_writable(store: Store) -> None:
    """At `maxmemory` or with a full disk, Redis still answers reads, but can admit no request."""
    store.call("SET", f"{store.prefix}write_check", 1, "PX", 10_000)


def ways_to_lose_data(store: Store) -> dict[str, str]:
    """How this Redis may lose bans, keys and usage, each with its remedy in redis.conf."""
    facts, ways = server_facts(store), {}
    if facts.get("aof_enabled") != "1":
        ways["Redis's append-only file is off, so a crash loses its last changes"] = (
            "appendonly yes"
        )
    if (policy := facts.get("maxmemory_policy")) != "noeviction":
        ways[f"Redis's eviction policy is {policy}, so it may drop data"] = (
            "maxmemory-policy noeviction"
        )
    return ways
