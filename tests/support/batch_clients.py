"""Real programs that use the Batch API. Each asks for two capitals, and returns the answers."""

import json
import os
import subprocess

from tests.support.tools import python_tool

QUESTIONS = 'questions = [f"What is the capital of {one}?" for one in ("France", "Italy")]\n'
INSPECT = """
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import BatchConfig

task, batch = Task([Sample(one) for one in questions]), BatchConfig(size=2, tick=1)
options = {"max_tokens": 16, "temperature": 0, "display": "none"}
(log,) = eval(task, f"openai/{sys.argv[1]}", batch=batch, **options)
assert log.status == "success", log.error
print(json.dumps([one.output.completion for one in log.samples]))
"""
CURATOR = """
from bespokelabs import curator

where = {"base_url": os.environ["OPENAI_BASE_URL"], "batch_check_interval": 1}
options = {"backend_params": where, "generation_params": {"max_tokens": 16, "temperature": 0}}
model = curator.LLM(sys.argv[1], batch=True, backend="openai", **options)
print(json.dumps(list(model(questions).dataset["response"])))
"""


def _run(tools, program, url, key, model, folder):
    (script := folder / "job.py").write_text(f"import json, os, sys\n{QUESTIONS}{program}")
    offline = {
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "TELEMETRY_ENABLED": "false",
        "HF_HUB_OFFLINE": "1",
    }
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "OPENAI_BASE_URL": url,
        "OPENAI_API_KEY": key,
        **offline,
    }
    done = subprocess.run(
        [tools / "python", script, model],
        env=env,
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def inspect_ai(*arguments):
    return _run(python_tool("inspect", "inspect-ai==0.3.298", "openai"), INSPECT, *arguments)


def curator(*arguments):
    return _run(python_tool("curator", "bespokelabs-curator==0.1.31"), CURATOR, *arguments)
