"""`outrider serve`: resolve the settings, start the services, and watch them."""

import errno
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import NoReturn

import msgspec
import structlog

from outrider import logs
from outrider.checkpoint.shards import has_weights
from outrider.config.arguments import Arguments, parse
from outrider.config.footprint import estimate_for, has_room
from outrider.config.hosts import launchers, remote_endpoints
from outrider.config.notices import notices
from outrider.config.resolve import (
    describe,
    inspect_machine,
    listen_address,
    log_level,
    with_files,
)
from outrider.errors import UserError
from outrider.launch.contract import Assignment
from outrider.launch.supervisor import Supervisor
from outrider.protocol.control import Role
from outrider.protocol.settings import Addresses, Endpoint, Settings

READY = "The server is fired up and ready to roll!"  # Launch scripts wait for SGLang's words.
JOINED = "The ranks here have loaded the model."
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
MAX_TEMP_PATH = 60  # A socket's path must stay under about 100 bytes.

log = structlog.get_logger()


def serve(words: Sequence[str]) -> None:
    args = parse(words)
    logs.configure(log_level(args), "launcher")
    launcher, remote = launchers(args), remote_endpoints(args)
    if launcher.index:
        settings = _settle(words, args)
        ranks = launcher.ranks(settings.topology.ranks)
        log.info("Joining the first host", address=remote[0].address, ranks=list(ranks))
        _supervise(settings, ranks, remote, listeners=())
    for endpoint in remote:
        log.info("Other launchers join here", address=endpoint.address)
    with _bind(*listen_address(args)) as listener:
        settings = msgspec.structs.replace(_settle(words, args), port=listener.getsockname()[1])
        with _explaining(settings.host, settings.port):
            listener.listen(4096)  # Only now, or clients would hang during a download.
        _supervise(settings, launcher.ranks(settings.topology.ranks), remote, (listener.fileno(),))


def _settle(words: Sequence[str], args: Arguments) -> Settings:
    described = describe(args, inspect_machine(args))
    _check_before_download(words, described)
    settings = with_files(described)
    for notice in notices(args, settings):
        log.warning(notice)
    return settings


def _check_before_download(words: Sequence[str], settings: Settings) -> None:
    """The worker measures the model anyway, but one that may not fit should not be fetched first.

    It runs in a process of its own, to keep torch out of this one.
    """
    rough = estimate_for(settings)
    generous = replace(rough, weight_bytes=2 * rough.weight_bytes)
    if has_weights(Path(settings.model_folder)) or has_room(settings, generous):
        return
    memory = settings.memory_bytes * (
        settings.topology.node_size if settings.device == "cpu" else 1
    )
    device = "--device", settings.device, "--device-memory", f"{memory}B"
    command = [sys.executable, "-P", "-m", "outrider", "plan", *words, *device, "--json"]
    output = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    if output and (error := json.loads(output[-1]).get("error")):
        raise UserError(error)


def _supervise(
    settings: Settings, ranks: range, remote: tuple[Endpoint, ...], listeners: tuple[int, ...]
) -> NoReturn:
    """The launcher that has the HTTP sockets runs every service; any other, only workers."""
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Honour nohup.
            signal.signal(number, _stop)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    ready_line = f"{READY} http://{host}:{settings.port}\n" if listeners else f"{JOINED}\n"
    temp = tempfile.gettempdir()
    parent = temp if len(os.fsencode(temp)) <= MAX_TEMP_PATH else "/tmp"
    with tempfile.TemporaryDirectory(prefix="outrider-", dir=parent) as folder:
        scheduler, detokenizer = (
            Endpoint(f"ipc://{folder}/{name}", "") for name in ("scheduler", "detokenizer")
        )
        addresses = Addresses((scheduler, *remote) if listeners else remote, detokenizer)
        supervisor = Supervisor()
        try:
            # Workers take longest to start.
            supervisor.start(
                [Assignment(Role.WORKER, r, settings, addresses, folder, ()) for r in ranks]
            )
            for role in (Role.TOKENIZER, Role.DETOKENIZER, Role.SCHEDULER) if listeners else ():
                inherited = listeners if role is Role.TOKENIZER else ()
                supervisor.start([Assignment(role, 0, settings, addresses, folder, inherited)])
            supervisor.watch(on_ready=lambda: logs.Lines(sys.stdout).write(ready_line))
        finally:
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            supervisor.stop()


def _stop(_number: int, _frame: FrameType | None) -> None:
    raise SystemExit(0)


def _bind(host: str, port: int) -> socket.socket:
    """The launcher takes the port, so that a clash shows before anything is downloaded."""
    with _explaining(host, port):
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.socket(family)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        return listener


@contextmanager
def _explaining(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except socket.gaierror as error:
        raise UserError(f"--host {host!r} is not an address: {error.strerror}") from None
    except UnicodeError:
        raise UserError(f"--host {host!r} is not an address") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(
                f"port {port} is in use on {host}; choose another with --port"
            ) from None
        raise UserError(
            f"cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}"
        ) from None
