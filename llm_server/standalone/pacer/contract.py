"""What llm-server knows about the pacer. This file imports nothing, so that both can read it."""

SCHEDULER = "pacer.vllm_adapter.scheduler"  # for --scheduler-cls
GAUGE = "llm_server_pacer"  # in vLLM's /metrics, with one of these values
PACING, UNSUITED, FAILED = 1, 0, -1

LONGEST_REST = 20  # seconds between two tokens of a reply that is not chat
FIXED_CHUNK, FIXED_STEP = (
    256,
    2048,
)  # tokens of one prompt in a step, and of a step, without a pacer
