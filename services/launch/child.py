"""The entry point of a service process: `python -m outrider.launch.child ROLE DESCRIPTOR`."""

import gc
import importlib
import os
import shutil
import socket
import sys
import threading
from contextlib import suppress

import msgspec
import structlog

from outrider import logs
from outrider.errors import UserError
from outrider.launch.contract import Assignment, Report, ServiceContext, Started, Stopped
from outrider.lazy_memory import trim_heap
from outrider.protocol.codec import ProtocolError
from outrider.protocol.sockets import this_process


def _follow_launcher(lifeline: socket.socket, run_folder: str) -> None:
    with suppress(OSError):
        lifeline.recv(1)
    shutil.rmtree(run_folder, ignore_errors=True)
    os._exit(1)


def main() -> None:
    lifeline = socket.socket(fileno=int(sys.argv[2]))
    if not (line := lifeline.makefile("rb").readline()):
        return
    job = msgspec.json.decode(line, type=Assignment)
    threading.Thread(target=_follow_launcher, args=(lifeline, job.run_folder), daemon=True).start()
    logs.configure(job.settings.log_level, job.role.value)

    def report(message: Report) -> None:
        with suppress(OSError):
            lifeline.sendall(msgspec.json.encode(message) + b"\n")

    def started() -> None:
        gc.freeze()  # What start-up built stays, so later collections need not walk it.
        gc.enable()
        trim_heap()
        report(Started())

    gc.disable()
    process = this_process(job.role, job.rank)
    try:
        service = importlib.import_module(f"outrider.{job.role}.service")
        service.run(ServiceContext(process, job.settings, job.addresses, job.listeners, started))
    except (UserError, ProtocolError) as error:
        report(Stopped(str(error)))
        os._exit(1)
    except Exception as error:
        structlog.get_logger().exception("The service failed")
        report(Stopped(f"the {job.role} failed: {type(error).__name__}: {error}"))
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main()
