# compose.yaml, with the host's AMD GPUs in the worker.

x-build: &build
  context: ..
  dockerfile: ops/docker/rocm.Dockerfile

services:
  worker:
    extends: {file: compose.yaml, service: worker}
    build: *build
    shm_size: 16g
    ulimits: {memlock: -1}
    environment:
      OUTRIDER_DEVICE: cuda  # torch's name for these too.
    # A device that the host lacks would stop the start, so the default is one that all have.
    devices: [/dev/kfd, /dev/dri, "${RDMA_DEVICES:-/dev/null}"]
    # The group that owns them differs between hosts: stat -c %g /dev/kfd
    group_add: [video, "${RENDER_GID:-110}"]

  tokenizer:
    extends: {file: compose.yaml, service: tokenizer}
    build: *build
  scheduler:
    extends: {file: compose.yaml, service: scheduler}
    build: *build
  detokenizer:
    extends: {file: compose.yaml, service: detokenizer}
    build: *build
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
