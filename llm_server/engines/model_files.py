"""Small files of a model or adapter, from a folder or the Hugging Face hub."""

import json
import logging
import os
from functools import lru_cache
from pathlib import Path

import requests

from llm_server.protocol.errors import engine_error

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
def own_chat_template(source: str) -> str | None:
    if template := read_model_file(source, "chat_template.jinja"):
        return template
    found = json.loads(read_model_file(source, "tokenizer_config.json") or "{}").get(
        "chat_template"
    )
    if isinstance(found, list):  # several, by name
        found = {entry["name"]: entry["template"] for entry in found}.get("default")
    return str(found) if found else None
