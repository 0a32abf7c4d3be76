"""What we choose for today's models. Each template holds only the marks that we look for."""

import base64
import json
import struct

import pytest

from llm_server.config.engine_settings import Launch
from llm_server.config.settings import engine_settings
from llm_server.engines.vllm import parse_vitals
from llm_server.fleet.capacity import capacity
from llm_server.launch.children import LaunchError
from llm_server.launch.engines.diagnosis import diagnose
from llm_server.launch.engines.families import traits_of
from llm_server.launch.engines.guesses import IMAGES, PACER, REASONING, TOOLS, to_give_up
from llm_server.launch.engines.installation import check_program, find_vllm
from llm_server.policy.engine_card import CacheLayout
from llm_server.policy.images import image_rule
from llm_server.policy.launch_status import LaunchStatus, Phase
from llm_server.policy.prompt_size import PromptSizes
from tests.support.real_engines import gpu_command

JSON_CALLS, XML_CALLS = "<tool_call>{}</tool_call>", "<tool_call><function=f><parameter=p>"
OPENS = "{% if add_generation_prompt %}<|im_start|>assistant\n"
SWITCH = f"{OPENS}{{% if enable_thinking is false %}}<think></think>"
FAMILIES = {
    "Qwen2.5": ("qwen2", JSON_CALLS + OPENS, "hermes", None),
    "Qwen3": ("qwen3", JSON_CALLS + SWITCH, "hermes", "qwen3"),
    "Qwen3 Instruct": ("qwen3_moe", f"<think>{JSON_CALLS}{OPENS}", "hermes", None),
    "Qwen3 Thinking": ("qwen3_next", f"{JSON_CALLS}{OPENS}<think>", "hermes", "qwen3"),
    "Qwen3-Coder": ("qwen3_moe", XML_CALLS + OPENS, "qwen3_coder", None),
    "Qwen3.6": ("qwen3_5_moe", XML_CALLS + SWITCH, "qwen3_coder", "qwen3"),
    "Gemma 3": ("gemma3", "<start_of_turn>", None, None),
    "Gemma 4": ("gemma4", "<|tool_call>", "gemma4", "gemma4"),
    "gpt-oss": ("gpt_oss", "<|channel|>", "openai", "openai_gptoss"),
    "Llama 3.1": ("llama", "Environment: ipython", "llama3_json", None),
    "SmolLM2": ("llama", OPENS, None, None),
    "Llama 4": ("llama4", "", "llama4_pythonic", None),
    "Devstral": ("mistral3", "", "mistral", None),
    "Magistral": ("mistral3", "[TOOL_CALLS][THINK]", "mistral", "mistral"),
    "GLM-4.7": ("glm4_moe_lite", "<tool_call>f<arg_key>" + SWITCH, "glm47", "glm45"),
    "R1": ("deepseek_v3", "<\uff5cAssistant\uff5c><think>", "deepseek_v3", "deepseek_r1"),
    "V3.1": ("deepseek_v3", "{% if thinking %}", "deepseek_v31", "deepseek_v3"),
    "Granite 4": ("granitemoehybrid", JSON_CALLS, "granite4", None),
    "Nemotron 3": ("nemotron_h", XML_CALLS + SWITCH, "qwen3_coder", "nemotron_v3"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gets_its_parsers(family):
    kind, template, *parsers = FAMILIES[family]
    traits = traits_of({"model_type": kind}, template)
    assert [traits.tool_parser, traits.reasoning_parser] == parsers


def command_for(folder, config, *args, **options):
    (snapshot := folder / "hub/models--m/snapshots" / ("a" * 40)).mkdir(parents=True, exist_ok=True)
    (snapshot / "config.json").write_text(json.dumps(config))
    (snapshot / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": XML_CALLS + SWITCH})
    )
    return " ".join(gpu_command(folder, args=[*args, "--revision", "a" * 40], **options))


def test_the_operators_own_flags_win(tmp_path):
    qwen = {"model_type": "qwen3_5", "vision_config": {}}
    ours = command_for(tmp_path, qwen)
    for flags in (
        "-choice --tool-call-parser qwen3_coder",
        "--reasoning-parser qwen3",
        "max_pixels",
    ):
        assert flags in ours
    theirs = command_for(tmp_path, qwen, "--tool_call_parser=x", "--mm-processor-kwargs.size", "1")
    assert "qwen3_coder" not in theirs and "max_pixels" not in theirs and "parser qwen3" in theirs


@pytest.mark.parametrize("pacing", [True, False])
def test_gemma_4_is_given_no_step_that_a_video_would_not_fit(tmp_path, pacing):
    command = command_for(tmp_path, {"model_type": "gemma4", "vision_config": {}}, pacing=pacing)
    assert '{"video": 0}' in command and "--max-num-batched-tokens" not in command


def test_adapters_get_one_api_server_with_data_parallel(tmp_path):
    models = {"a": {"adapter": {"path": str(tmp_path)}}}
    assert "--api-server-count 1" in command_for(tmp_path, {}, "-dp", "2", models=models)
    assert "--api-server-count" not in command_for(tmp_path, {}, "-dp", "2")


@pytest.mark.parametrize(
    ("cause", "has_remedy", "expected"),
    [
        ("Qwen3ReasoningParser could not locate think start/end tokens", False, [REASONING]),
        ("KeyError: invalid tool call parser: gemma4", False, [TOOLS]),
        ("AttributeError: 'Scheduler' object has no attribute", False, [PACER]),
        ("error: argument --scheduler-cls: unknown", True, [PACER]),
        ("error: argument --dtype: unknown", True, []),
        ("KeyError: 7", False, [TOOLS, REASONING, IMAGES]),
        ("CUDA out of memory, in the tool parser", True, []),
    ],
)
def test_which_guess_a_failed_start_costs(cause, has_remedy, expected):
    assert to_give_up([PACER, TOOLS, REASONING, IMAGES], cause, has_remedy) == expected


def test_a_warning_is_not_taken_for_the_cause():
    lines = [
        "ModuleNotFoundError: No module named 'torchcodec'",
        "WARNING 12-29 08:51:30 [model.py:1] 32768 is greater than the derived max_model_len",
        "ERROR 12-29 08:51:37 [core.py:1] ImportError: gone",
    ]
    assert diagnose("\n".join(lines)) == ("ImportError: gone", "")


def test_a_vllm_on_the_path_has_its_version_checked(tmp_path, monkeypatch):
    (tmp_path / "vllm").write_text("#!/bin/sh\necho INFO 12-29 08:00:01.5 hello; echo 0.34.0")
    (tmp_path / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("LLM_SERVER_VLLM_PYTHON", raising=False)
    with pytest.raises(LaunchError, match=r"has 0\.34\.0"):
        check_program(find_vllm(Launch("m")).program)


def capacity_of(ranks, full_requests, block, mamba="None", **launch):
    labels = f'block_size="{block}",num_gpu_blocks="{ranks * 400_000 // block}",'
    labels += f'kv_cache_max_concurrency="{full_requests}",mamba_block_size="{mamba}",'
    labels += f'kv_cache_size_tokens="{int(full_requests * 32000)}"'
    vitals = parse_vitals(f"vllm:cache_config_info{{{labels}}} 1.0\n" * ranks)
    status = LaunchStatus(Phase.UP, [], 0, **launch)
    return capacity(engine_settings("main", {}), vitals.kv_tokens, vitals.blocks, status)


def test_slots_scale_with_the_ranks_and_keep_within_the_mamba_blocks():
    assert [capacity_of(ranks, 12.5, 16).slots for ranks in (1, 2)] == [128, 256]
    assert capacity_of(2, 12.5, 16, most_sequences=95).slots == 190


def test_the_fixed_cost_of_a_request_follows_from_what_vllm_tells():
    assert capacity_of(1, 12.5, 16).layout is None
    mamba = capacity_of(2, 11.36364, 800, mamba="800")
    assert (mamba.kv_tokens, mamba.layout) == (800_000, CacheLayout(2400, 1, 800))
    windows = capacity_of(1, 7, 16, window=1024, window_layers=5)
    assert windows.layout == CacheLayout(5200, 1024, 16) and 380_000 < windows.kv_tokens < 400_000


@pytest.mark.parametrize(
    ("model", "bound", "tokens"),
    [
        ("Qwen/Qwen3-VL-8B", None, 11_907),
        ("qwen3_5", 2**21, 2048),
        ("qwen2_5_vl", None, 15_552),
        ("google/gemma-3-12b-it", None, 260),
        ("other", None, 1000),
    ],
)
def test_a_photos_tokens_follow_from_its_pixels_and_the_model(model, bound, tokens):
    header = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 4032, 3024) + bytes(60)
    url = f"data:image/png;base64,{base64.b64encode(header).decode()}"
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    sizes = PromptSizes.of_chat({"messages": [message]}, image_rule(model, bound))
    assert 0 <= sizes.by_bytes[0] - tokens < 30 and 0 <= sizes.likely[0] - tokens < 40
