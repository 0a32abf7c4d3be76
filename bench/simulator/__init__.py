"""vLLM's real scheduler and our real Redis scripts in virtual time. It runs in vLLM's environment.

There is no HTTP and no tokenizer here, so prompt sizes are exact, and every GPU is a model.
"""

import os

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
}
