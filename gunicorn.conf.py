"""gunicorn reads this file by itself when it starts in this folder."""

from llm_server.web.gunicorn_conf import *  # noqa: F403
