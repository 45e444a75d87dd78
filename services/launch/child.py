"""The entry point of service processes: `python -m outrider.launch.child ROLE DESCRIPTOR ...`.

With several descriptors it is a fork server: it imports the service once, forks a process for each,
and stays to report how they end.
"""

import gc
import importlib
import os
import shutil
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

import msgspec
import structlog

from outrider import logs
from outrider.errors import Hopeless, UserError
from outrider.launch.contract import (
    DRAIN,
    Alive,
    Assignment,
    Drained,
    Exited,
    Loaded,
    Report,
    ServiceContext,
    Stalled,
    Started,
    Stopped,
)
from outrider.launch.pulse import Pulse
from outrider.lazy_memory import trim_heap
from outrider.protocol.codec import ProtocolError
from outrider.protocol.control import Role
from outrider.protocol.sockets import this_process

# One rank's death makes the others' collectives fail. The death is what should be reported, by
# the launcher or, if it was on another host, by the scheduler.
PEER_GRACE_S = 3.0
PARTING_S = 0.2  # For a drained service's last messages to leave.


def main() -> None:
    gc.disable()
    module = f"outrider.{sys.argv[1]}.service"
    lifelines = [socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[2:]]
    if len(lifelines) == 1:
        _serve(module, lifelines[0])
    with suppress(Exception):  # Each child then meets the fault too, and reports it.
        importlib.import_module(module)
    gc.freeze()  # Or a collection would write to every page that the children share.
    children = {}
    for lifeline in lifelines:
        if not (pid := os.fork()):
            for other in set(lifelines) - {lifeline}:
                other.close()
            _serve(module, lifeline)
        children[pid] = lifeline
    while children:
        pid, status = os.wait()
        with children.pop(pid) as lifeline:
            _report(lifeline, Exited(pid, os.waitstatus_to_exitcode(status)))
    os._exit(0)


def _serve(module: str, lifeline: socket.socket) -> NoReturn:
    try:
        job = msgspec.json.decode(lifeline.makefile("rb").readline(), type=Assignment)
    except (OSError, msgspec.DecodeError):  # The launcher has gone already.
        os._exit(1)
    following = lifeline, job.run_folder, (draining := threading.Event())
    threading.Thread(target=_follow_launcher, args=following, daemon=True).start()
    level, topology = job.launch.settings.log_level, job.launch.settings.topology
    has_peers = job.role is Role.WORKER and topology.ranks > 1
    if has_peers and topology.local_rank(job.rank) and level != "debug":
        level = "error"  # It would only repeat what the host's first rank says.
    logs.configure(level, job.role.value, {"rank": job.rank} if has_peers or job.rank else {})

    def started() -> None:
        gc.freeze()  # What start-up built stays, so later collections need not walk it.
        gc.enable()
        trim_heap()
        _report(lifeline, Started(os.getpid()))

    def fail(reason: str, final: bool = False) -> NoReturn:
        _report(lifeline, Stopped(reason, final))
        os._exit(1)

    def leave() -> NoReturn:
        _report(lifeline, Drained())
        os._exit(0)

    context = ServiceContext(
        process=this_process(job.role, job.rank),
        launch=job.launch,
        restarts=job.restarts,
        first_checksum=job.first_checksum,
        pulse=Pulse(lambda: _report(lifeline, Alive(), socket.MSG_DONTWAIT)),
        draining=draining,
        started=started,
        loaded=lambda checksum: _report(lifeline, Loaded(checksum)),
        stalled=lambda reason: _report(lifeline, Stalled(reason)),
        fail=fail,
        leave=leave,
    )
    try:
        importlib.import_module(module).run(context)
    except (UserError, ProtocolError) as error:
        fail(str(error), final=isinstance(error, Hopeless))
    except Exception as error:
        time.sleep(PEER_GRACE_S * has_peers)
        structlog.get_logger().exception("The service failed")
        fail(f"{job.name} failed: {type(error).__name__}: {error}")
    time.sleep(PARTING_S * (job.role is not Role.TOKENIZER))
    leave()


def _report(lifeline: socket.socket, message: Report, flags: int = 0) -> None:
    with suppress(OSError):
        lifeline.sendall(msgspec.json.encode(message) + b"\n", flags)


def _follow_launcher(lifeline: socket.socket, run_folder: str, draining: threading.Event) -> None:
    with suppress(OSError):
        while lifeline.recv(1) == DRAIN:
            draining.set()
    shutil.rmtree(run_folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()
