# llm-server's config. A saved change applies within seconds; a bad one is refused, and logged.
# Check it with `llm-server config check`. Every setting is described in docs/config.md.

# `processes` needs `llm-server reload`, and the other three a restart.
listen: 127.0.0.1:5000
processes: 2
data_dir: ./data
# redis: redis://127.0.0.1:6379/0

# public_url: https://llm.example.org
trusted_proxies: [127.0.0.1]  # nginx on this host

site:
  name: Our GPU
  notice: Ask the operator for an invite.

engines:
  main:
    # Either the `url` of a running engine, or `launch:` with `model` and `args` for vLLM.
    url: http://127.0.0.1:8000
    # Keeps agents' conversations in up to half of the free RAM. Or give a size, such as 64GiB.
    ram_cache: auto
  # More models share the cards by themselves; see docs/gpus.md.
  # small: {launch: {model: Qwen/Qwen3-4B-Instruct-2507}, on_demand: true}

# The engines' models are discovered. This section only adds to them.
# models:
#   Qwen/Qwen2.5-1.5B-Instruct:
#     aliases: [gpt-3.5-turbo]
#     defaults: {temperature: 0.7}
#     cost: 4  # each of its tokens counts four times in quotas; see docs/costs.md

# A limit that is left out is no limit.
default_tier: chat
tiers:
  chat:  # people at a keyboard
    requests_per_minute: 60
    tokens_per_minute: 200k
    tokens_per_day: 5M
    concurrent: 4  # more than this wait; they are not refused
    queued: 16
    max_output_tokens: 8192
    audio_seconds_per_day: 7200  # if an engine transcribes speech
    weight: 2  # the share of a busy engine

  agent:  # coding agents: long prompts, long outputs
    requests_per_minute: 120
    tokens_per_minute: 2M
    tokens_per_day: 50M
    concurrent: 8
    queued: 32
    max_output_tokens: 32768
    audio_seconds_per_day: 7200
    weight: 2

  batch:  # scripts; past their quota they go on, on slots that nobody else wants
    requests_per_minute: 1200
    tokens_per_day: 10M
    over_quota: idle
    concurrent: 16
    queued: 256
    max_output_tokens: 4096
    audio_seconds_per_day: 36000
    weight: 1

  front_end:  # Open WebUI or a chat bot: all of its people together. See docs/members.md
    hidden: true
    concurrent: 64
    queued: 1024
    weight: 20

# Members can sign in at Discord, GitHub or an OpenID provider; see docs/sign-in.md.
# sign_in:
#   club: {kind: discord, guild: "ID", client_id: "ID", client_secret: "${DISCORD_SECRET}"}

# For previous_response_id, which Vercel's SDK and others need. The text is kept encrypted.
responses:
  keep_seconds: 3600

# OpenAI's Files and Batch routes. Members' files are kept on this disk, as plain text.
batches:
  keep_days: 7
  user_bytes: 1G
  total_bytes: 20G

# Tells you when an engine is down, Redis fails or the disk fills. Try it with `llm-server alerts test`.
# alerts:
#   webhooks: [https://discord.com/api/webhooks/ID/TOKEN]

usage_retention_days: 400
