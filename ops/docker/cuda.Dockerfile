# For NVIDIA GPUs. torch brings CUDA's libraries, and Triton needs the compiler at run time.
FROM python:3.11.13-slim-bookworm

RUN --mount=type=bind,target=/src \
    sh /src/ops/docker/install.sh

USER 10001:10001
ENV HF_HOME=/srv/outrider/cache/huggingface TRITON_CACHE_DIR=/srv/outrider/cache/triton
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV OUTRIDER_HOST=0.0.0.0
VOLUME /srv/outrider/cache
HEALTHCHECK --interval=10s --timeout=35s --start-period=60m CMD ["outrider", "health"]
ENTRYPOINT ["outrider"]
CMD ["serve"]
