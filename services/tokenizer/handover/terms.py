"""What two instances must have in common, and how one shows the other that it has the key."""

import hmac

from outrider.protocol.control import Capacity
from outrider.protocol.drafters import HeadSpec, MtpSpec
from outrider.protocol.settings import Settings, Unified

HANDSHAKE_PATH, PREFILL_PATH = "/disaggregation/handshake", "/disaggregation/prefill"
SIGNATURE_HEADER = "X-Outrider-Signature"
CONTENT_TYPE = "application/msgpack"
MISMATCH, STUCK = 409, 504  # Statuses.
_ALIKE = "weights_digest", "model_plugin", "load_format", "dtype", "quantization"


def agreed(settings: Settings, capacity: Capacity) -> dict[str, str]:
    """All that gives KV its meaning. Layouts, page sizes and back ends may differ."""
    own, mode = settings.agreed(), settings.disaggregation
    assert not isinstance(mode, Unified)
    has_kv = isinstance(settings.drafter, MtpSpec | HeadSpec)
    return {
        "model": f"{settings.model.architecture} {settings.fingerprint}",
        **{name: own[name] for name in _ALIKE},
        "kv_cache_dtype": settings.kv_cache_dtype + "fnuz" * capacity.fnuz,
        "speculative_algorithm": f"{own['speculative_algorithm']} {own['drafter']}"
        if has_kv
        else "none",
        "draft layers, by speculative_num_steps,": str(settings.speculation.rewind),
        "windows within context_length": str([c.window for c in capacity.cache_groups.windows]),
        "disaggregation_transfer_backend": mode.transport.backend,
    }


def signature(key: str, body: bytes) -> str:
    """An order names the addresses that KV goes to, so not just anybody may give one."""
    return hmac.new(key.encode(errors="replace"), body, "sha256").hexdigest()
