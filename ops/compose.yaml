# Outrider on CPUs, one service to a container, with Jaeger, Prometheus and Grafana.
# docs/deployment.md has the variables. The services wait for each other, so none has depends_on.

x-link: &link
  OUTRIDER_SCHEDULER_ADDRESS: scheduler:30100
  # The first service to start makes the key.
  OUTRIDER_CLUSTER_KEY_FILE: /srv/outrider/keys/cluster-key
  OUTRIDER_LOG_LEVEL: ${OUTRIDER_LOG_LEVEL:-info}

x-behind: &behind
  <<: *link
  OUTRIDER_HEALTH_PORT: "30101"

x-outrider: &outrider
  build:
    context: ..
    dockerfile: ops/docker/cpu.Dockerfile
  pull_policy: build  # Every compose file here gives its images the same names.
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - cache:/srv/outrider/cache
    - keys:/srv/outrider/keys
  healthcheck:
    test: [CMD, outrider, health]
    interval: 10s
    timeout: 35s
    start_period: 60m

services:
  tokenizer:
    <<: *outrider
    command: tokenizer ${TOKENIZER_FLAGS:-}
    environment:
      <<: *link
      OUTRIDER_API_KEY: ${OUTRIDER_API_KEY:-}
      OUTRIDER_ADMIN_API_KEY: ${OUTRIDER_ADMIN_API_KEY:-}
      # It listens on every address of its container, so only this makes it check `Host`.
      OUTRIDER_ALLOWED_HOSTS: tokenizer,${OUTRIDER_ALLOWED_HOSTS:-}
      OUTRIDER_OTLP_TRACES_ENDPOINT: http://jaeger:4317
    ports:
      - ${API_ADDRESS:-127.0.0.1:30000}:30000

  scheduler:
    <<: *outrider
    command: scheduler
    environment:
      <<: *behind
      OUTRIDER_CRASH_DUMP_FOLDER: /srv/outrider/cache/crash-dumps

  worker:
    <<: *outrider
    command: worker ${WORKER_FLAGS:-}
    environment:
      <<: *behind
      OUTRIDER_MODEL_PATH: ${OUTRIDER_MODEL_PATH:-HuggingFaceTB/SmolLM2-135M-Instruct}
      OUTRIDER_PROFILE_DIR: /srv/outrider/profiles
      HF_TOKEN: ${HF_TOKEN:-}
    volumes:
      - cache:/srv/outrider/cache
      - keys:/srv/outrider/keys
      - profiles:/srv/outrider/profiles

  detokenizer:
    <<: *outrider
    command: detokenizer
    environment: *behind

  jaeger:
    image: jaegertracing/jaeger:2.10.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:16686:16686

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.1
    restart: unless-stopped
    # There is no account, and so no password: whoever reaches the port can look, and not save.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_USERS_VIEWERS_CAN_EDIT: "true"  # For Explore, where traces open. Nothing can be saved.
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/serving.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    ports:
      - 127.0.0.1:3000:3000

volumes:
  cache:
  keys:
  profiles:
  prometheus:
