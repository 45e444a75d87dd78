"""A private server's launcher: `python -m outrider.offline.owned OWNER_PID SOCKET`.

Its flags arrive as a JSON line on stdin, which then stays open for as long as the owner lives. It
writes the ready line to stdout, and in the end its reason for failing.
"""

import json
import os
import select
import shutil
import signal
import sys
import threading
import time
from typing import NoReturn

import structlog

from outrider import logs
from outrider.config import flags
from outrider.config.arguments import Arguments, parse
from outrider.config.hosts import launchers
from outrider.config.roles import log_level
from outrider.config.tls import TLS_FLAGS
from outrider.errors import UserError
from outrider.launch.serve import serve_with
from outrider.offline.private import FAILED, STOP_TIMEOUT_S

LOOK_S = 0.25
_LISTENING = (
    *(flags.HOST, flags.PORT, flags.UDS, flags.HEALTH_PORT),
    *(
        flags.ALLOWED_ORIGINS,
        flags.ALLOWED_HOSTS,
        flags.ROOT_PATH,
        flags.CLIENT_CERTIFICATES,
        *TLS_FLAGS,
    ),
)


def main() -> None:
    owner, path = int(sys.argv[1]), sys.argv[2]
    folder = os.path.dirname(path)
    try:
        if line := sys.stdin.readline():
            threading.Thread(target=_follow, args=(owner, folder), daemon=True).start()
            _serve(json.loads(line), path)
    except UserError as error:
        logs.Lines(sys.stdout).write(f"\n{FAILED}{' '.join(str(error).splitlines())}\n")
        sys.exit(1)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _serve(words: list[str], path: str) -> NoReturn:
    asked = parse(words, variables=os.environ)
    kept = asked.without(_LISTENING).given
    defaults = {flags.LOG_LEVEL.name: "warning", flags.SHUTDOWN_TIMEOUT.name: 0}
    args = Arguments({**defaults, **kept, flags.UDS.name: path})
    logs.configure(log_level(args), "launcher")
    for name in (flag.name for flag in _LISTENING if flag in asked):
        structlog.get_logger().warning(f"{name} changes nothing: this server is private.")
    if launchers(args).index:
        raise UserError("only node 0 takes requests: run `outrider serve` on the other hosts")
    serve_with(words, args)


def _follow(owner: int, folder: str) -> NoReturn:
    """The owner's forks hold the pipe open too, so the parent is watched as well."""
    while os.getppid() == owner and not select.select([sys.stdin], [], [], LOOK_S)[0]:
        pass
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(STOP_TIMEOUT_S)  # A download's threads would keep the process for hours.
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()
