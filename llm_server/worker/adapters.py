"""Loads LoRA adapters on first use."""

from llm_server.engines.vllm import VllmEngine
from llm_server.store.adapters import LoadedAdapters


def ensure_loaded(
    engine: VllmEngine, loaded: LoadedAdapters, name: str, source: str, reported_missing: bool
) -> None:
    if not reported_missing and loaded.touch(name, source):
        return
    with loaded.locked():
        if reported_missing and not engine.has_model(name):  # it restarted
            loaded.remove(name, source)
        if loaded.touch(name, source):
            return
        # First any older version under this name, then the least recently used.
        others = sorted(loaded.least_used_first(), key=lambda adapter: adapter[0] != name)
        for position, (other, other_source) in enumerate(others):
            if other == name or len(others) - position >= engine.settings.max_adapters:
                loaded.remove(other, other_source)
                engine.unload_adapter(other)
        engine.load_adapter(name, source)
        loaded.add(name, source)
