"""Whether this instance prefills for others, or has others prefill for it."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from urllib.parse import urlsplit

from outrider.config import flags
from outrider.config.arguments import Arguments, with_variable
from outrider.config.hosts import is_loopback
from outrider.config.keys import MAKING_A_KEY
from outrider.errors import UserError
from outrider.protocol.settings import DecodeMode, PrefillMode, Transport, Unified

BOOTSTRAP_VARIABLE = "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT"


def resolve_disaggregation(args: Arguments) -> Unified | PrefillMode | DecodeMode:
    mode, urls = args[flags.DISAGGREGATION_MODE], (*args.get(flags.PREFILL_URL, {}),)
    if urls and mode != "decode":
        raise UserError("--prefill-url needs --disaggregation-mode decode")
    if mode == "null":
        return Unified()
    if mode == "prefill":
        return PrefillMode(_transport(args))
    if not urls:
        raise UserError(
            "--disaggregation-mode decode needs --prefill-url: it calls prefill instances itself, "
            "with no router"
        )
    return DecodeMode(
        _transport(args),
        urls,
        all(is_loopback(urlsplit(url).hostname or "") for url in urls),
        args.get(flags.TRANSFER_PORT, 0),
        with_variable(args, flags.TRANSFER_TIMEOUT),
    )


def check_key(mode: Unified | PrefillMode | DecodeMode, key: str) -> None:
    if isinstance(mode, DecodeMode) and not mode.on_loopback and not key:
        raise UserError(f"a --prefill-url is off loopback, so KV needs a key: {MAKING_A_KEY}")


def disaggregation_notices(args: Arguments) -> Iterator[str]:
    mode, backend = resolve_disaggregation(args), args[flags.TRANSFER_BACKEND]
    decode_only = flags.TRANSFER_PORT, flags.TRANSFER_TIMEOUT
    if isinstance(mode, Unified):
        for flag in (flags.TRANSFER_BACKEND, flags.IB_DEVICES, *decode_only):
            if flag in args:
                yield f"{flag.name} changes nothing without --disaggregation-mode."
        return
    if backend != mode.transport.backend:
        yield f"{flags.TRANSFER_BACKEND.name} {backend} becomes zmq, the built-in transport."
    if backend == "mooncake":
        yield "Mooncake listens on every interface, with no key and no encryption."
    elif flags.IB_DEVICES in args:
        yield f"{flags.IB_DEVICES.name} changes nothing: only mooncake uses RDMA."
    if isinstance(mode, PrefillMode):
        idle = [flag.name for flag in decode_only if flag in args]
        for name in idle + [BOOTSTRAP_VARIABLE] * bool(os.environ.get(BOOTSTRAP_VARIABLE)):
            yield f"{name} changes nothing here: a decode instance listens for KV, and times it."


def _transport(args: Arguments) -> Transport:
    if args[flags.TRANSFER_BACKEND] != "mooncake":
        return Transport("zmq", "")
    if not find_spec("mooncake"):
        raise UserError("the mooncake transport is an extra: pip install 'outrider[mooncake]'")
    return Transport("mooncake", args.get(flags.IB_DEVICES, "").replace(" ", ""))
