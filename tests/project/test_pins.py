"""The Triton that is tested is the one that the pinned torch brings to a GPU."""

import re
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
PINS = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "ops/constraints.txt").read_text(), re.M))
# From Requires-Dist in torch's CUDA wheels. A CPU wheel names no Triton, so nothing installed
# beside one can tell. To move torch's pin, look up the new wheel's requirement and add it here.
TRITON_OF_TORCH = {"2.11.0": "3.6.0", "2.13.0": "3.7.1"}


def test_the_pinned_triton_is_the_pinned_torchs():
    assert PINS["triton"] == TRITON_OF_TORCH.get(PINS["torch"])
    if metadata.version("torch").partition("+")[0] == PINS["torch"]:
        required = re.findall(r"^triton==([\d.]+)", "\n".join(metadata.requires("torch")), re.M)
        assert set(required) <= {PINS["triton"]}
