# Prometheus rules. They expect a scrape job named llm-server.
groups:
  - name: llm-server
    rules:
      - alert: LlmServerDown
        expr: up{job="llm-server"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "llm-server does not answer. See: journalctl -u llm-server"}
      - alert: LlmServerStoreDown
        expr: llm_server_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Redis is away or full, so new requests are refused. Run: llm-server doctor"}
      - alert: LlmServerEngineDown
        expr: llm_server_engine_up == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "The engine {{ $labels.engine }} is down, or has no worker."}
      - alert: LlmServerPacerFailed
        expr: llm_server_engine_pacer < 0
        labels: {severity: warning}
        annotations: {summary: "The engine {{ $labels.engine }} runs without its pacer. Run: llm-server doctor"}
      - alert: LlmServerFailing
        expr: >-
          sum(rate(llm_server_requests_total{outcome=~"engine_error|internal_error"}[10m]))
          > 0.05 * sum(rate(llm_server_requests_total{route=~"/v1/.*"}[10m]))
        for: 5m
        labels: {severity: warning}
        annotations: {summary: Over 5% of requests fail in the engine or the server.}
      - alert: LlmServerLongWaits
        expr: histogram_quantile(0.5, sum by (le) (rate(llm_server_queue_wait_seconds_bucket[15m]))) > 30
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Half of all requests wait over 30 s. See llm_server_waits_total for what is short."}
      - alert: LlmServerConfigRefused
        expr: increase(llm_server_config_reloads_total{result="refused"}[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "An edit of the config was refused. Run: llm-server config check"}
