# Copy env.example to .env, edit it, and run `docker compose up -d`. See docs/deploy.md.
name: llm-server

services:
  nginx:
    image: nginx:stable
    restart: unless-stopped
    depends_on: [llm-server]
    ports: ["80:80", "443:443"]
    command:
      - sh
      - -c
      - >-
        sed 's/llm.example.org/${DOMAIN:?set DOMAIN in .env}/g; s/127.0.0.1:5000/172.30.50.3:5000/;
        s,/var/log/nginx/llm-server.log,/dev/stdout,' /site.conf >/etc/nginx/conf.d/default.conf
        && sed -i 's/worker_connections .*/worker_connections 16384;/' /etc/nginx/nginx.conf
        && exec nginx -g 'daemon off; worker_rlimit_nofile 65536;'
    volumes:
      - ../nginx/llm-server.conf:/site.conf:ro
      - /etc/letsencrypt:/etc/letsencrypt:ro
      - /var/www/html:/var/www/html:ro
    networks:
      front: {ipv4_address: 172.30.50.2}

  llm-server:
    build: {context: ../.., dockerfile: deploy/docker/Dockerfile}
    restart: unless-stopped
    depends_on:
      redis: {condition: service_healthy}
    env_file: .env  # for each ${NAME} in the config
    environment:
      LLM_SERVER_CONFIG: /etc/llm-server/llm-server.yaml
    ports: ["127.0.0.1:5000:5000"]  # for /admin and /metrics
    volumes: ["./config:/etc/llm-server:ro", "state:/var/lib/llm-server"]
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 60s
    networks:
      front: {ipv4_address: 172.30.50.3}
      store:
      engine:

  backup:
    build: {context: ../.., dockerfile: deploy/docker/Dockerfile}
    restart: unless-stopped
    depends_on:
      redis: {condition: service_healthy}
    env_file: .env
    environment:
      LLM_SERVER_CONFIG: /etc/llm-server/llm-server.yaml
    entrypoint: [sh, -c]
    # If a backup fails, the container ends, and Docker starts it again.
    command: ["mkdir -p backups; while llm-server backup --keep 30 backups; do sleep 86400; done"]
    healthcheck: {disable: true}
    volumes: ["./config:/etc/llm-server:ro", "backups:/var/lib/llm-server"]
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    networks: [store]

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    healthcheck: {test: [CMD, redis-cli, ping], interval: 2s}
    volumes: ["redis:/data"]
    networks: [store]

  vllm:
    image: vllm/vllm-openai:v0.36.0
    restart: unless-stopped
    command: >-
      ${MODEL:-Qwen/Qwen2.5-1.5B-Instruct}
      --enable-prompt-tokens-details
      --disable-uvicorn-access-log
      --scheduling-policy=priority
      --scheduler-cls=pacer.vllm_adapter.scheduler
      --max-model-len=auto
      --enable-auto-tool-choice
      --tool-call-parser=${TOOL_PARSER:-hermes}
      ${RAM_CACHE_GIB:+--kv-offloading-size=${RAM_CACHE_GIB} --kv-transfer-config.kv_load_failure_policy=recompute}
    environment:
      HF_TOKEN: ${HF_TOKEN:-}
      VLLM_NO_USAGE_STATS: "1"
      VLLM_MAX_IMAGE_PIXELS: "64000000"
      PYTHONPATH: /opt/llm-server
      PROMETHEUS_MULTIPROC_DIR: /run/metrics  # so that /metrics tells how the pacer is
    tmpfs: [/run/metrics]
    shm_size: 1024g  # only a limit. vLLM keeps its cache in RAM there
    volumes:
      - models:/root/.cache/huggingface
      - ../../llm_server/standalone/pacer:/opt/llm-server/pacer:ro
    networks: [engine]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

networks:
  front:
    # Without IPv6 here, Docker relays IPv6 members itself, and they all get its one address.
    enable_ipv6: true
    ipam: {config: [{subnet: 172.30.50.0/24}, {subnet: "fd30:50::/64"}]}
  store: {internal: true}
  engine:

volumes: {state: {}, backups: {}, redis: {}, models: {}}
