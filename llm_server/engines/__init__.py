"""One module for each kind of engine."""

from types import MappingProxyType

from llm_server.engines.base import Engine
from llm_server.engines.openai import OpenAiEngine
from llm_server.engines.petals import PetalsEngine
from llm_server.engines.vllm import VllmEngine

# From the most able to the least.
KINDS = MappingProxyType[str, type[Engine]](
    {"vllm": VllmEngine, "openai": OpenAiEngine, "petals": PetalsEngine}
)
ABILITIES = MappingProxyType({name: kind.abilities for name, kind in KINDS.items()})
