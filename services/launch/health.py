"""The launcher's own `/health`, and `outrider health`, which asks one without needing curl."""

import http.client
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from outrider.errors import UserError
from outrider.launch import ports

PATIENCE_S = 30
USAGE = """\
usage: outrider health [PORT | URL]

Exits with 0 if /health there answers 200, and otherwise with 1 and the reason. The default is
OUTRIDER_HEALTH_PORT, OUTRIDER_PORT or 30000, on this host."""


def answer(host: str, port: int, ailment: Callable[[], str]) -> None:
    """From now on, in a thread."""

    class Handler(BaseHTTPRequestHandler):
        timeout = PATIENCE_S

        def do_GET(self) -> None:
            known = urlsplit(self.path).path in ("/health", "/ready")
            reason = ailment() if known else "only /health is served here"
            self.send_response(404 if not known else 503 if reason else 200)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.end_headers()
            self.wfile.write(reason.encode() * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        def handle_error(self, *_: object) -> None:
            """A prober that hangs up early is no news."""

    server = Server((host, port), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = ports.bind(host, port, "--health-port")
    ports.listen(server.socket, "--health-port")
    threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()


def health(words: Sequence[str]) -> None:
    if len(words) > 1 or {"--help", "-h"} & set(words):
        print(USAGE)
        raise SystemExit(len(words) > 1)
    usual = (os.environ.get(f"OUTRIDER_{name}", "").strip() for name in ("HEALTH_PORT", "PORT"))
    target = words[0] if words else next(filter(str.isdecimal, usual), "30000")
    target = f"{_own_host()}:{target}" if target.isdecimal() else target
    try:
        url = urlsplit(target if "://" in target else f"http://{target}")
        if url.scheme != "http" or not url.hostname:
            raise ValueError("expected a port or an http URL")
        with closing(http.client.HTTPConnection(url.hostname, url.port, PATIENCE_S)) as connection:
            connection.request("GET", url.path.rstrip("/") or "/health")
            reply = connection.getresponse()
            status, reason = reply.status, reply.read(500).decode(errors="replace")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(f"{target}: {error}") from None
    if status != 200:
        raise UserError(f"{target} answered {status}: {reason}")


def _own_host() -> str:
    host = os.environ.get("OUTRIDER_HOST", "").strip()
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]" if ":" in host else host
