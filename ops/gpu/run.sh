#!/usr/bin/env bash
# The entry point of the GPU bundle: ./run.sh check|speed|tune [--help]
# It needs a Python with torch, Triton and transformers; PYTHON names one other than python3.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
export PYTHONPATH="$here:$here/libraries${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1
python=${PYTHON:-python3}

built_for=$(cat "$here/python-version")
found=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
if [ "$found" != "$built_for" ]; then
  echo "This bundle is for Python $built_for, and $python is $found. Set PYTHON, or build it" \
    "again with: make gpu-bundle ARGS='--python-version $found'" >&2
  exit 1
fi
exec "$python" -m ops.gpu.qualify "$@"
