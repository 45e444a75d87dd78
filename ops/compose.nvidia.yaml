# compose.yaml, with the host's NVIDIA GPUs in the worker. It needs the NVIDIA Container Toolkit.

x-build: &build
  context: ..
  dockerfile: ops/docker/cuda.Dockerfile

services:
  worker:
    extends: {file: compose.yaml, service: worker}
    build: *build
    shm_size: 16g
    ulimits: {memlock: -1}
    environment:
      OUTRIDER_DEVICE: cuda
    # A device that the host lacks would stop the start, so the default is one that all have.
    devices: ["${RDMA_DEVICES:-/dev/null}"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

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
