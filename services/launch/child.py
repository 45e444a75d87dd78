"""The entry point of service processes: `python -m outrider.launch.child ROLE DESCRIPTOR ...`.

With several descriptors it is a fork server: it imports the service once, forks a process for each,
and stays to report how they end.
"""

import gc
import importlib
import os
import shutil
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NoReturn

import msgspec
import structlog

from outrider import logs
from outrider.errors import Hopeless, PeerRestarted, UserError
from outrider.launch.contract import Assignment, ServiceContext
from outrider.launch.pulse import Pulse
from outrider.launch.reports import (
    Drain,
    Drained,
    DroppedLogLines,
    Exited,
    Loaded,
    Order,
    Report,
    Stalled,
    Started,
    Stopped,
)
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
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The launcher gets it too, and drains.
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
    orders = lifeline.makefile("rb")
    try:
        job = msgspec.json.decode(orders.readline(), type=Assignment)
    except (OSError, msgspec.DecodeError):  # The launcher has gone already.
        os._exit(1)
    pulse = Pulse(lambda report: _report(lifeline, report, socket.MSG_DONTWAIT))
    following = orders, job.run_folder, (draining := threading.Event()), pulse
    threading.Thread(target=_follow_launcher, args=following, daemon=True).start()
    level, topology = job.launch.settings.log_level, job.launch.settings.topology
    has_peers = job.role is Role.WORKER and topology.ranks > 1
    if has_peers and topology.local_rank(job.rank) and level != "debug":
        level = "error"  # It would only repeat what the host's first rank says.
    fields = {"rank": job.rank} if has_peers or job.rank else {}
    logs.configure(level, job.role.value, fields, job.launch.logs_to_terminal)

    def started() -> None:
        gc.freeze()  # What start-up built stays, so later collections need not walk it.
        gc.enable()
        trim_heap()
        _report(lifeline, Started(os.getpid()))

    def fail(reason: str, final: bool = False, blameless: bool = False) -> NoReturn:
        _report(lifeline, Stopped(reason, final, blameless))
        os._exit(1)

    def leave() -> NoReturn:
        _report(lifeline, Drained())
        os._exit(0)

    context = ServiceContext(
        process=this_process(job.role, job.rank),
        launch=job.launch,
        restarts=job.restarts,
        first_checksum=job.first_checksum,
        tokenizer_source=job.tokenizer_files or Path(job.launch.settings.tokenizer_folder),
        pulse=pulse,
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
        fail(str(error), isinstance(error, Hopeless), isinstance(error, PeerRestarted))
    except Exception as error:
        time.sleep(PEER_GRACE_S * has_peers)
        structlog.get_logger().exception("The service failed")
        fail(f"{job.name} failed: {type(error).__name__}: {error}")
    time.sleep(PARTING_S * (job.role is not Role.TOKENIZER))
    leave()


def _report(lifeline: socket.socket, message: Report, flags: int = 0) -> None:
    with suppress(OSError):
        lifeline.sendall(msgspec.json.encode(message) + b"\n", flags)


def _follow_launcher(
    orders: BinaryIO, run_folder: str, draining: threading.Event, pulse: Pulse
) -> None:
    with suppress(OSError, msgspec.DecodeError):
        for line in orders:
            match msgspec.json.decode(line, type=Order):
                case Drain():
                    draining.set()
                case DroppedLogLines(total):
                    pulse.dropped_log_lines = total
    shutil.rmtree(run_folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()
