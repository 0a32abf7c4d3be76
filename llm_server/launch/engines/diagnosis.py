"""Why an engine did not start, from its own output, and what to do about it. No I/O."""

import re

_REMEDIES = {
    r"Insufficient space in /dev/shm": "enlarge /dev/shm, which is `shm_size` in Docker",
    r"GatedRepoError|gated repo|Access to model .* is restricted": (
        "accept the model's licence on its hub page, and set HF_TOKEN in the environment"
    ),
    r"RepositoryNotFoundError|not a valid model identifier|Invalid repository ID|Repo id must": (
        "check `launch.model`; a private model also needs HF_TOKEN in the environment"
    ),
    r"Cannot find any model weights|Couldn't instantiate the backend tokenizer": (
        "the model lacks files: check its folder, or on a hub name a complete commit with "
        "--revision in `launch.args`"
    ),
    r"driver on your system is too old|driver version is insufficient|Error 80[34]:": (
        "install NVIDIA's driver 580 or later: vLLM is built for CUDA 13"
    ),
    r"compiled with an unsupported toolchain|cudaErrorUnsupportedPtxVersion": (
        "install NVIDIA's driver 595 or later: on this card, it must compile CUDA 13.2 kernels"
    ),
    r"Failed to infer device type|no NVIDIA driver|No CUDA GPUs|CUDA unknown error": (
        "check that `nvidia-smi` works for this user, and run `nvidia-modprobe -u -c=0` as root"
    ),
    r"less than desired GPU memory utilization": (
        "stop what else uses the GPU, or put the engines in one `swap_group`, or lower "
        "--gpu-memory-utilization in `launch.args`"
    ),
    r"larger than the available KV cache|greater than the derived max_model_len": (
        "lower --max-model-len in `launch.args`, or leave it out"
    ),
    r"(?i:out of memory)|No available memory for the cache|Cannot auto-fit max_model_len": (
        "the model is too large for this memory: take a quantized or smaller one. If engines share "
        "a card, `llm-server gpus plan` shows what each gets"
    ),
    r"exceeds available Mamba cache blocks": "lower --max-num-seqs in `launch.args`",
    r"Chunked MM input disabled": "raise --max-num-batched-tokens in `launch.args`",
    r"No space left on device": "free some disk space; HF_HOME says where models are kept",
    r"unrecognized arguments|error: argument": "correct `launch.args`",
    r"trust_remote_code=True": "if you trust its authors, add --trust-remote-code to `launch.args`",
    r"Failed to find C compiler|Python\.h: No such file": "install gcc and python3-dev",
    r"No module named '(hivemind|petals|torch)'": (
        "start with scripts/run, which installs Petals, or set the engine's `launch.python`"
    ),
    r"failed to connect to bootstrap peers": "check `launch.initial_peers`: none of them answers",
    r"Petals does not support model type": "Petals runs Llama, BLOOM and Falcon models only",
}
# vLLM's last exceptions only say to look further up, at the one of the process that failed first.
_LOOK_ABOVE = "See root cause above|See stack trace for root cause"
_ERROR = re.compile(rf"\b(?:\w*(?:Error|Exception)|error): (?!.*(?:{_LOOK_ABOVE})).*")
_PREFIX = re.compile(r"\x1b\[[\d;]*m|^\(\w+ pid=\d+\) |\b[A-Z]+ [\d-]+ [\d:]+ \[\S+\] ")
_HARMLESS = re.compile(r"\b(?:DEBUG|INFO|WARNING) [\d-]+ [\d:]+ \[")  # a good start has these too
_IGNORED = r"(?m)^Exception ignored in.*\nTraceback.*\n(?: .*\n)*.*"
MAX_CAUSE_CHARACTERS = 1000


def diagnose(output: str) -> tuple[str, str]:
    """The cause in the engine's words, and our remedy if we know one."""
    # Python's complaints about destructors, as it exits, come after the cause and would hide it.
    output = re.sub(_IGNORED, "", output)
    lines = [line for line in output.splitlines() if line.strip()]
    lines = [line for line in lines if not _HARMLESS.search(line)] or lines
    lines = [_PREFIX.sub("", line).strip() for line in lines]
    first_error = next((at for at, line in enumerate(lines) if _ERROR.search(line)), None)
    # What came before the first error were warnings, which a good start has too.
    suspects = lines[-10:] if first_error is None else lines[first_error:]
    for pattern, remedy in _REMEDIES.items():
        for line in suspects:
            if re.search(pattern, line) and not line.startswith(("File ", "raise ")):
                return line[:MAX_CAUSE_CHARACTERS], remedy
    errors = [found[0] for line in suspects if (found := _ERROR.search(line))]
    return (errors[-1] if errors else "\n".join(suspects))[:MAX_CAUSE_CHARACTERS], ""
