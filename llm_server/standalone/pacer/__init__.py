"""The pacer: it runs inside vLLM, and sizes each step so that chat stays fast on any GPU.

vLLM works in steps. In one step it makes a token for each *reply* that has begun, and reads a
*chunk* of some prompts. A long step is efficient, but everyone waits for its end.

    contract.py      has the names and numbers that llm-server shares with it
    step_cost.py     learns how long a step takes on this GPU
    prompts.py       says in what order prompts are read, and who makes room for whom
    plan.py          has the rules for what goes into the next step
    pacer.py         keeps their state from one step to the next
    gauges.py        tells llm-server its state, and what tokens cost, in vLLM's /metrics
    vllm_adapter.py  connects that to vLLM. No other file imports vLLM

It is imported as the top-level package `pacer`, in vLLM's environment.
"""
