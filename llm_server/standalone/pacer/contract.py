"""What llm-server knows about the pacer. This file imports nothing, so that both can read it."""

SCHEDULER = "pacer.vllm_adapter.scheduler"  # for --scheduler-cls
GAUGE = "llm_server_pacer"  # in vLLM's /metrics, with one of these values
PACING, UNSUITED, FAILED = 1, 0, -1
PRICE_GAUGE = "llm_server_token_seconds"  # likewise, with each field of Prices as a `term`
# In a request's `vllm_xargs`: empty the GPU's cache first, so that a hit can come only from RAM.
EMPTY_GPU_CACHE = "empty_gpu_cache"
SKIP_RAM = {"max_offload_tokens": 0}  # as `kv_transfer_params`: RAM is not to keep this prompt

LONGEST_REST = 20  # seconds between two tokens of a reply that is not chat
FIXED_CHUNK, FIXED_STEP = (
    256,
    2048,
)  # tokens of one prompt in a step, and of a step, without a pacer
