# For CPUs. The kernels choose their instruction set at run time.
FROM python:3.11.13-slim-bookworm

RUN --mount=type=bind,target=/src \
    sh /src/ops/docker/install.sh --index-url https://download.pytorch.org/whl/cpu \
    && apt-get purge -y --auto-remove g++

USER 10001:10001
ENV HF_HOME=/srv/outrider/cache/huggingface
ENV OUTRIDER_HOST=0.0.0.0
VOLUME /srv/outrider/cache
HEALTHCHECK --interval=10s --timeout=35s --start-period=60m CMD ["outrider", "health"]
ENTRYPOINT ["outrider"]
CMD ["serve"]
