"""In place of vLLM's command. It takes memory by vLLM 0.36's rule, and then is a scripted engine.

The rule is in vllm/v1/worker/extensible_kv_cache.py:
    cache = min(share * card - own use, free - margin) - peak activations
Own use is the fall in the whole card's free memory since the start, whoever took it.
"""

import json
import os
import sys
import time
from pathlib import Path

import pynvml

GIB = 2**30
CUDA_CONTEXT, MARGIN, LOAD_SECONDS = GIB * 2 // 5, GIB, 0.3


def flag(name, default=None):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else default


def note(event, **more):
    with open(pynvml.folder() / "events", "a") as events:
        facts = {"event": event, "model": name, "cards": cards, "time": time.time(), **more}
        print(json.dumps(facts), file=events)


def take(size):
    global held
    if any(pynvml.free(card) < size for card in cards):
        note("out of memory")
        sys.exit("torch.OutOfMemoryError: CUDA out of memory.")
    held += size
    pynvml.hold(dict.fromkeys(cards, held))


folder, name, held = Path(sys.argv[2]), flag("--served-model-name"), 0
truth = json.loads((folder / "truth.json").read_text())
width = int(flag("--tensor-parallel-size", flag("--pipeline-parallel-size", 1)))
visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(pynvml.cards())))))
cards = list(map(int, visible.split(",")))[:width]
share = float(flag("--gpu-memory-utilization", 1))
note("starts", flags=sys.argv[3:], visible=os.environ.get("CUDA_VISIBLE_DEVICES"))
take(CUDA_CONTEXT)
free_before = {card: pynvml.free(card) for card in cards}
take(truth["weights"] // width)
print(f"INFO Model loading took {truth['weights'] / width / GIB:.2f} GiB memory", flush=True)
time.sleep(LOAD_SECONDS)
cache = min(
    min(share * pynvml.cards()[card] - (before - pynvml.free(card)), pynvml.free(card) - MARGIN)
    for card, before in free_before.items()
)
cache = int(cache - truth["activations"]) if truth["token"] else 0
tokens = cache * width // (truth["token"] or 1)
context = min(tokens, truth["context"]) if truth["token"] else truth["context"]
if truth["token"]:
    print(f"INFO Available KV cache memory: {cache / GIB:.2f} GiB", flush=True)
    if cache <= 0:
        note("no cache")
        sys.exit("ValueError: No available memory for the cache blocks.")
    print(f"INFO Maximum concurrency for {context:,} tokens per request: {tokens / context:.2f}x")
take(cache + truth["activations"])
note("up", context=context, tokens=tokens)
sys.stdout.flush()
engine = ["-m", "tests.support.scripted_engine", "--model", name, "--context", str(context)]
engine += [] if truth["token"] else ["--embed"]
os.execv(sys.executable, [sys.executable, *engine, "--port", flag("--port")])
