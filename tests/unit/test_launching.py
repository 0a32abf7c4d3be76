import json
import runpy
from itertools import pairwise

import pytest

from llm_server.launch.children import LaunchError
from llm_server.launch.engines.diagnosis import diagnose
from llm_server.runtime.folding import Trouble
from tests.support.processes import ROOT
from tests.support.real_engines import gpu_command

WRAPPERS = [
    "Exception: WorkerProc initialization failed due to an exception in a background process. "
    "See stack trace for root cause.",
    "(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.",
]


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("ValueError: Free memory on device cuda:0 (3.2/23.4 GiB) on startup is less than desired "
         "GPU memory utilization (0.92, 21.5 GiB).", "swap_group"),
        ("ValueError: To serve at least one request, 16.0 GiB KV cache is needed, which is larger "
         "than the available KV cache memory (4.5 GiB).", "--max-model-len"),
        ("torch.OutOfMemoryError: CUDA out of memory.", "quantized"),
        ("OSError: You are trying to access a gated repo.", "HF_TOKEN"),
        ("RuntimeError: The NVIDIA driver on your system is too old (found version 12040).", "580"),
        ("RuntimeError: Cannot find any model weights with `owner/name`", "--revision"),
        ("ValueError: Couldn't instantiate the backend tokenizer from one of:", "--revision"),
        ("KeyError: 'nobody knows'", ""),
    ],
)  # fmt: skip
def test_a_failed_start_gives_the_engines_own_cause_and_a_remedy(line, remedy):
    prefix = "(EngineCore pid=7) ERROR 12-25 10:00:00 [core.py:1139] "
    warning = "WARNING 12-25 [a.py:1] If you run out of memory, lower the batch"
    trace = [f'{prefix}  File "core.py", line 1, in run'] * 40
    cause, found = diagnose("\n".join([warning, *trace, prefix + line, *trace, *WRAPPERS]))
    assert cause == line and remedy in found and bool(found) == bool(remedy)


def test_complaints_of_destructors_do_not_hide_the_cause():
    ignored = "Exception ignored in: <f>\nTraceback (most recent call last):\n  File\nOSError: late"
    assert diagnose(f"RuntimeError: no peer\n{ignored}\n{ignored}")[0] == "RuntimeError: no peer"


def flags(command):
    return dict(pairwise(command))


def test_the_context_fits_the_memory_unless_the_operator_sets_it(tmp_path):
    assert flags(gpu_command(tmp_path))["--max-model-len"] == "auto"
    assert "auto" not in gpu_command(tmp_path, args=["--max_model_len=8k"])


def test_scheduling_flags_follow_the_revision_that_is_launched(tmp_path):
    cached, decoder, encoder = tmp_path / "hub/models--m", "a" * 40, "b" * 40
    for commit, kind in ((decoder, "LlamaForCausalLM"), (encoder, "BertModel")):
        (snapshot := cached / "snapshots" / commit).mkdir(parents=True)
        (snapshot / "config.json").write_text(json.dumps({"architectures": [kind]}))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(encoder)
    chunks = "--long-prefill-token-threshold"
    assert chunks not in gpu_command(tmp_path, pacing=False)
    assert chunks in gpu_command(tmp_path, args=["--revision", decoder], pacing=False)


POLICY, PACER = "--scheduling-policy priority", "--scheduler-cls pacer.vllm_adapter.scheduler"
CHUNK, STEP = "--long-prefill-token-threshold 256", "--max-num-batched-tokens 2048"
TEXT, VISION = {"architectures": ["LlamaForCausalLM"]}, {"vision_config": {}}


@pytest.mark.parametrize(
    ("model", "args", "pacing", "expected"),
    [
        (TEXT, [], True, f"{POLICY} {PACER}"),
        (TEXT, [], False, f"{POLICY} {CHUNK} {STEP}"),
        (TEXT, ["--scheduling_policy=fcfs"], True, f"{CHUNK} {STEP}"),
        (TEXT, ["--scheduler-cls", "mine.Own"], True, f"{POLICY} {CHUNK} {STEP}"),
        (TEXT, ["--no-enable-chunked-prefill"], False, POLICY),
        ({"architectures": ["BertModel"]}, [], False, POLICY),
        (VISION, [], False, f"{POLICY} --long-prefill-token-threshold 512"),
        (VISION, ["--mm-processor-kwargs", "{}"], False, POLICY),
    ],
)
def test_steps_are_paced_or_cut_as_the_model_and_the_operator_allow(
    tmp_path, model, args, pacing, expected
):
    (snapshot := tmp_path / "hub/models--m/snapshots" / ("a" * 40)).mkdir(parents=True)
    (snapshot / "config.json").write_text(json.dumps(model))
    command = " ".join(gpu_command(tmp_path, args=[*args, "--revision", "a" * 40], pacing=pacing))
    assert f"access-log {expected} --max-model-len" in command


def test_a_gpu_needs_vllm_035(tmp_path):
    with pytest.raises(LaunchError, match=r"vllm 0.34.1. On a GPU, llm-server needs 0.35"):
        gpu_command(tmp_path, version="0.34.1")


def test_lora_flags_follow_from_the_adapters(tmp_path):
    models = {}
    for name, config in (
        ("a", {"r": 8}),
        ("b", {"r": 32}),
        ("c", {"r": 8, "rank_pattern": {"q": 48}}),
    ):
        (tmp_path / name).mkdir()
        (tmp_path / name / "adapter_config.json").write_text(json.dumps(config))
        models[name] = {"adapter": {"path": str(tmp_path / name)}}
        found = flags(gpu_command(tmp_path, models=models))
        expected = {"a": ("1", "16"), "b": ("2", "32"), "c": ("3", "64")}[name]
        assert (found["--max-loras"], found["--max-lora-rank"]) == expected
    assert "--max-loras" not in gpu_command(tmp_path, models=models, args=["--max-loras", "2"])


@pytest.mark.parametrize(
    ("driver", "card", "passes"),
    [("570.1", 8.9, False), ("580.6", 8.9, True), ("580.6", 12.0, False), ("595.4", 12.0, True)],
)
def test_the_driver_is_checked_before_any_download(tmp_path, monkeypatch, driver, card, passes):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {driver}, {card}")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    problem = runpy.run_path(ROOT / "scripts/environments.py")["driver_problem"]()
    assert problem is None if passes else f"is {driver}" in problem


def messages(states):
    trouble = Trouble()
    told = ((now, bad, trouble.note(bad, now, 4)) for now, bad in enumerate(states))
    return [one for one in told if one[2] is not None][1:]  # the first says that all is well


def test_a_blip_is_not_told_and_flapping_is_folded():
    well, bad = [False] * 10, [True] * 10
    assert messages(well + [True] * 3 + well) == []
    flapping = messages(well + (bad + well) * 20 + well * 30)
    assert flapping == [(14, True, 0), (24, False, 0), (614, False, 19)]
    assert messages(well + bad + well + bad * 7)[-1] == (90, True, 0)


def test_apts_locks_are_waited_for(tmp_path, monkeypatch):
    (tmp_path / "apt-get").write_text(
        f'#!/bin/sh\necho "$@" >>{tmp_path}/calls\n'
        f"[ $(wc -l <{tmp_path}/calls) -gt 1 ] || {{ echo 'E: Could not get lock'; exit 100; }}"
    )
    (tmp_path / "apt-get").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    monkeypatch.setattr("os.geteuid", lambda: 0)
    assert runpy.run_path(ROOT / "scripts/environments.py")["apt_install"]("redis")
    *updates, install = (tmp_path / "calls").read_text().splitlines()
    assert updates == ["update"] * 2 and "DPkg::Lock::Timeout" in install
