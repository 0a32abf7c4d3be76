"""The config file that `init` writes: the example, with the operator's choices in it."""

import json

from llm_server.config.bundled import bundled_text

_LAUNCH = """launch:
      model: {}
      # Tool calls, reasoning and images need no flags. Any that you give win over ours.
      # args: [--kv-cache-dtype, fp8]"""


def starter_config(
    engine: str | None,
    model: str | None,
    data_dir: str | None,
    redis: str | None,
    public_url: str | None,
) -> str:
    text = bundled_text("config/llm-server.yaml")
    choices = [
        ("url: http://127.0.0.1:8000", "url: {}", engine if not model else None),
        ("url: http://127.0.0.1:8000", _LAUNCH, model),
        ("data_dir: ./data", "data_dir: {}", data_dir),
        ("# redis: redis://127.0.0.1:6379/0", "redis: {}", redis),
        ("# public_url: https://llm.example.org", "public_url: {}", public_url),
    ]
    for line, layout, value in choices:
        if value:
            text = text.replace(line, layout.format(json.dumps(value, ensure_ascii=False)), 1)
    return text
