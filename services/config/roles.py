"""Which service reads which flag, when each is started alone.

Only a worker has the device that sizes and kernels depend on, so it resolves the settings. The
others take those from it, and put in the values of their own flags.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any, cast

import msgspec

from outrider.checkpoint.files import own_cache, user_path
from outrider.config import flags, foreign
from outrider.config.arguments import Arguments, with_variable
from outrider.config.flags import Flag
from outrider.config.hosts import LINK_FLAGS
from outrider.config.tracing import resolve_tracing
from outrider.errors import UserError
from outrider.protocol.control import Offer, Role
from outrider.protocol.settings import LogLevel, Settings

TIMEOUT_VARIABLE = "SGLANG_HEALTH_CHECK_TIMEOUT"
WATCHDOG_VARIABLE = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"
_EVERY_ROLE: tuple[Flag[Any], ...] = (
    *LINK_FLAGS, flags.DIST_TIMEOUT, flags.HOST, flags.HEALTH_PORT, flags.HEALTH_TIMEOUT,
    flags.CONFIG, flags.LOG_LEVEL, flags.WATCHDOG_TIMEOUT, flags.MAX_RESTARTS,
    flags.SHUTDOWN_TIMEOUT,
)  # fmt: skip
_OWN: Mapping[Role, tuple[Flag[Any], ...]] = {
    Role.TOKENIZER: (
        flags.PORT, flags.INCREMENTAL_STREAMING, flags.MAX_QUEUED_REQUESTS, flags.API_KEY,
        flags.TOKENIZERS, flags.LOG_REQUESTS, flags.METRICS_PREFIX, flags.ENABLE_TRACE,
        flags.OTLP_ENDPOINT, flags.OTLP_SERVICE_NAME, flags.TRACE_SAMPLE_RATIO, flags.TRACE_PROMPTS,
        flags.ADMIN_API_KEY, flags.ALLOWED_HOSTS,
        flags.UDS, flags.ALLOWED_ORIGINS, flags.LOW_PRIORITY_FIRST, flags.CERTIFICATE,
        flags.PRIVATE_KEY, flags.KEY_PASSWORD, flags.CLIENT_AUTHORITIES, flags.RECOVERY_TIMEOUT,
        foreign.SCHEDULE_POLICY,
    ),
    Role.SCHEDULER: (
        flags.DECODE_LOG_INTERVAL, flags.CHECK_INVARIANTS, flags.DUMP_FOLDER, flags.DUMP_PROMPTS,
    ),
    Role.DETOKENIZER: (flags.STREAM_INTERVAL, flags.DETOKENIZERS, flags.DETOKENIZER_PORT),
    Role.WORKER: (flags.PROFILE_DIR, flags.NODE_RANK, flags.BASE_GPU_ID, flags.CPU_THREADS),
}  # fmt: skip


def reader_of(flag: Flag[Any]) -> str:
    """For people."""
    if flag in _EVERY_ROLE:
        return "all"
    return next((role for role, own in _OWN.items() if flag in own), Role.WORKER)


def log_level(args: Arguments) -> LogLevel:
    return cast(LogLevel, args.get(flags.LOG_LEVEL, "info"))


def service_fields(args: Arguments) -> dict[str, Any]:
    """The fields of `Settings` that depend on neither the model nor the device."""
    profiles = os.environ.get("SGLANG_TORCH_PROFILER_DIR", "").strip() or tempfile.gettempdir()
    dumps = args.get(flags.DUMP_FOLDER, str(own_cache() / "crash-dumps"))
    return {
        "host": args.get(flags.HOST, "127.0.0.1"),
        "port": args.get(flags.PORT, 30000),
        "uds": str(user_path(uds).absolute()) if (uds := args.get(flags.UDS, "")) else "",
        "allowed_origins": args.get(flags.ALLOWED_ORIGINS, ("*",)),
        "allowed_hosts": args.get(flags.ALLOWED_HOSTS, ()),
        "schedule_low_priority_values_first": args.get(
            flags.LOW_PRIORITY_FIRST, args.get(foreign.SCHEDULE_POLICY, "") == "priority"
        ),
        "stream_interval": args.get(flags.STREAM_INTERVAL, 1),
        "incremental_streaming_output": args.get(flags.INCREMENTAL_STREAMING, False),
        "max_queued_requests": args.get(flags.MAX_QUEUED_REQUESTS, 4096),
        "tokenizer_worker_num": args.get(flags.TOKENIZERS, 1),
        "detokenizer_worker_num": args.get(flags.DETOKENIZERS, 1),
        "detokenizer_port": args.get(flags.DETOKENIZER_PORT, 0),
        "health_check_timeout": float(
            with_variable(args, flags.HEALTH_TIMEOUT, TIMEOUT_VARIABLE, 20)
        ),
        "watchdog_timeout": with_variable(args, flags.WATCHDOG_TIMEOUT, WATCHDOG_VARIABLE, 300.0),
        "recovery_timeout": args.get(flags.RECOVERY_TIMEOUT, 1800.0),
        "shutdown_timeout": float(args.get(flags.SHUTDOWN_TIMEOUT, 25)),
        "max_restarts": args.get(flags.MAX_RESTARTS, 5),
        "crash_dump_folder": str(user_path(dumps).absolute()),
        "crash_dump_prompts": args.get(flags.DUMP_PROMPTS, False),
        "dist_timeout": args.get(flags.DIST_TIMEOUT, 600.0),
        "check_invariants": args.get(flags.CHECK_INVARIANTS, False),
        "log_level": log_level(args),
        "log_requests": args.get(flags.LOG_REQUESTS, False),
        "decode_log_interval": args.get(flags.DECODE_LOG_INTERVAL, 40),
        "metrics_prefix": args.get(flags.METRICS_PREFIX, "outrider_"),
        "tracing": resolve_tracing(args),
        "trace_prompts": args.get(flags.TRACE_PROMPTS, False),
        "profile_dir": str(user_path(args.get(flags.PROFILE_DIR, profiles)).absolute()),
    }


def for_role(role: Role, args: Arguments) -> tuple[Arguments, list[str]]:
    """Without the flags that only another service reads, and with a notice for those."""
    others = {other: own for other, own in _OWN.items() if other is not role}
    notices = [
        f"{', '.join(names)}: only the {other} reads {'it' if len(names) == 1 else 'them'}."
        for other, own in others.items()
        if (names := [flag.name for flag in own if flag in args])
    ]
    return args.without(flag for own in others.values() for flag in own), notices


def shared_flags(args: Arguments) -> dict[str, str]:
    """Digests of the values that the worker resolves for all."""
    local = (*_EVERY_ROLE, *(flag for own in _OWN.values() for flag in own), *foreign.EQUIVALENT)
    return {
        name: hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]
        for name, value in args.without(local).given.items()
    }


def adopt(offer: Offer, args: Arguments, version: str) -> Settings:
    """A flag of the worker's may be repeated here, as a shared config file would."""
    try:
        settings = msgspec.json.decode(offer.settings, type=Settings)
    except msgspec.DecodeError as error:
        raise UserError(f"the worker is of another release than {version}: {error}") from None
    if settings.version != version:
        raise UserError(f"version differs: {version} here, {settings.version} at the worker")
    if problems := list(_contradictions(shared_flags(args), offer.flags)):
        raise UserError(f"{'; '.join(problems)}. The worker settles that for all: give it there")
    return msgspec.structs.replace(settings, **service_fields(args))


def _contradictions(ours: Mapping[str, str], workers: Mapping[str, str]) -> Iterator[str]:
    for name, digest in ours.items():
        if name not in workers:
            yield f"{name} is given here, and not to the worker"
        elif workers[name] != digest:
            yield f"{name} has another value at the worker"
