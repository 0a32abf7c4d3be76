"""A host with cards: stand-ins for NVIDIA's driver and for vLLM, which share files in a folder."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.processes import ROOT, wait_for

GIB = 2**30
HERE = Path(__file__).parent


def write_model(folder, weights, kv_heads=8, layers=32, context=131_072, activations=1.5, **config):
    """A model's small files, and what it really takes. Sizes are in GiB."""
    folder.mkdir(parents=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "max_position_embeddings": context,
        **config,
    }
    token = 0 if config["model_type"] == "bert" else 2 * layers * kv_heads * 128 * 2
    truth = {"weights": int(weights * GIB), "activations": int(activations * GIB)}
    index = {"metadata": {"total_size": truth["weights"]}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "truth.json").write_text(json.dumps(truth | {"token": token, "context": context}))
    return str(folder)


ENCODER = {"architectures": ["BertModel"], "model_type": "bert", "context": 512, "activations": 0.4}


class GpuHost:
    """`cards` are their sizes in GiB."""

    def __init__(self, folder, *cards):
        self.folder = folder
        (folder / "vllm/entrypoints/cli").mkdir(parents=True)
        shutil.copy(HERE / "vllm_main.py", folder / "vllm/entrypoints/cli/main.py")
        shutil.copy(HERE / "pynvml.py", folder)
        (folder / "vllm.dist-info").mkdir()
        (folder / "vllm.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.36.0\n")
        (folder / "cards").write_text(json.dumps([size * GIB for size in cards]))
        (folder / "events").touch()
        self.env = {"PYTHONPATH": f"{folder}:{ROOT}", "GPU_HOST": str(folder)}

    def engine(self, name, weights, model=None, launch=None, **settings):
        path = write_model(self.folder / "models" / name, weights, **(model or {}))
        return {"launch": {"model": path, "python": sys.executable, **(launch or {})}, **settings}

    def serve(self, stack, engines, **config):
        return stack.server(engines=engines, options={"env": self.env, "seconds": 60}, **config)

    def events(self, *kinds):
        found = map(json.loads, (self.folder / "events").read_text().splitlines())
        return [one for one in found if not kinds or one["event"] in kinds]

    def last_start(self, model):
        return [one for one in self.events("up") if one["model"] == model][-1]

    def holders(self, card):
        """The ids of the live processes that hold memory on it."""
        script = f"import pynvml; print(list(pynvml.holders({card})))"
        return json.loads(subprocess.check_output([sys.executable, "-c", script], env=self.env))

    @contextmanager
    def other_program(self, card, gib):
        script = f"import pynvml, time; pynvml.hold({{{card}: {gib * GIB}}}); time.sleep(600)"
        with subprocess.Popen([sys.executable, "-c", script], env=self.env) as process:
            try:
                wait_for((self.folder / f"{process.pid}.holds").exists)
                yield process
            finally:
                process.kill()
