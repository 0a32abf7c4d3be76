"""Small files of a model or adapter, from a folder or the Hugging Face hub."""

import json
import logging
import os
from functools import lru_cache
from pathlib import Path

import requests

from llm_server.protocol.errors import engine_error
from llm_server.protocol.events import Json

_log = logging.getLogger(__name__)


def read_model_file(source: str, name: str) -> str | None:
    """None if the folder or repository has no such file."""
    try:
        if os.path.isabs(source):
            path = Path(source) / name
            return path.read_text(encoding="utf-8-sig") if path.is_file() else None
        hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
        token = os.environ.get("HF_TOKEN")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        response = requests.get(f"{hub}/{source}/resolve/main/{name}", headers=headers, timeout=60)
        if response.status_code == 404:
            return None
        response.raise_for_status()
        return response.content.decode("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        _log.error("cannot read %s of %s: %s", name, source, error)
        raise engine_error("The model's files could not be read.") from None


@lru_cache(maxsize=1024)
def own_prompt_format(source: str) -> Json | None:
    """Its chat template, if it has one, with the tokens that templates refer to."""
    try:
        config = json.loads(read_model_file(source, "tokenizer_config.json") or "{}")
        template = read_model_file(source, "chat_template.jinja") or config.get("chat_template")
        if isinstance(template, list):  # several, by name
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        spec = {"template": str(template)}
        for name in ("bos_token", "eos_token"):
            token = config.get(name) or ""
            spec[name] = token["content"] if isinstance(token, dict) else token
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        _log.error("cannot read tokenizer_config.json of %s: %r", source, error)
        raise engine_error("The model's files could not be read.") from None
    return spec if template else None
