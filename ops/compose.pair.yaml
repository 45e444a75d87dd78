# compose.yaml as a decode instance, with a prefill instance beside it. They share one key and cache.

x-prefill: &prefill
  OUTRIDER_SCHEDULER_ADDRESS: prefill-scheduler:30100

services:
  worker:
    extends: {file: compose.yaml, service: worker}
    environment:
      OUTRIDER_DISAGGREGATION_MODE: decode
      OUTRIDER_PREFILL_URL: http://prefill-tokenizer:30000
  tokenizer:
    extends: {file: compose.yaml, service: tokenizer}
  scheduler:
    extends: {file: compose.yaml, service: scheduler}
  detokenizer:
    extends: {file: compose.yaml, service: detokenizer}

  prefill-worker:
    extends: {file: compose.yaml, service: worker}
    environment:
      <<: *prefill
      OUTRIDER_DISAGGREGATION_MODE: prefill
  # It is made from the detokenizer's entry, since the tokenizer's would publish its port.
  prefill-tokenizer:
    extends: {file: compose.yaml, service: detokenizer}
    command: tokenizer
    environment:
      <<: *prefill
      OUTRIDER_HEALTH_PORT: ""
      OUTRIDER_API_KEY: ${OUTRIDER_API_KEY:-}
      OUTRIDER_ADMIN_API_KEY: ${OUTRIDER_ADMIN_API_KEY:-}
      OUTRIDER_OTLP_TRACES_ENDPOINT: http://jaeger:4317
  prefill-scheduler:
    extends: {file: compose.yaml, service: scheduler}
    environment: *prefill
  prefill-detokenizer:
    extends: {file: compose.yaml, service: detokenizer}
    environment: *prefill

  jaeger:
    extends: {file: compose.yaml, service: jaeger}
  prometheus:
    extends: {file: compose.yaml, service: prometheus}
  grafana:
    extends: {file: compose.yaml, service: grafana}

volumes:
  cache:
  keys:
  profiles:
  prometheus:
