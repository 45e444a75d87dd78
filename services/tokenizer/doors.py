"""Taking connections from a socket that the launcher has opened."""

import asyncio
import json
import resource
import socket
import ssl
import time
from contextlib import suppress

import structlog
from aiohttp import web

from outrider.launch.ports import BACKLOG
from outrider.tokenizer.errors import ApiError

SPARE_DESCRIPTORS = 64  # Clients never get these, which links and files need.
NO_DESCRIPTORS = "the server has too many connections (ulimit -n); try again"

log = structlog.get_logger()


class Door:
    """Accepts connections while there are descriptors to spare, and turns the rest away."""

    def __init__(self, descriptor: int, server: web.Server, tls: ssl.SSLContext | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._server = server
        self._tls = tls
        self._opening: set[asyncio.Task[None]] = set()
        self._quiet_until = 0.0
        self._listener = socket.socket(fileno=descriptor)
        self._listener.setblocking(False)
        self._listener.listen(BACKLOG)
        self._watch()

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()

    def _watch(self) -> None:
        if (descriptor := self._listener.fileno()) >= 0:
            self._loop.add_reader(descriptor, self._accept)

    def _accept(self) -> None:
        try:
            client, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):  # Another tokenizer took it, or it has left.
            return
        except OSError as error:
            self._warn(str(error))
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(0.1, self._watch)
            return
        client.setblocking(False)
        most, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= most <= client.fileno() + SPARE_DESCRIPTORS:  # It got the lowest that was free.
            self._turn_away(client)
        else:
            self._opening.add(task := asyncio.create_task(self._open(client)))
            task.add_done_callback(self._opening.discard)

    async def _open(self, client: socket.socket) -> None:
        with suppress(OSError):  # A failed TLS handshake.
            await self._loop.connect_accepted_socket(self._server, client, ssl=self._tls)

    def _turn_away(self, client: socket.socket) -> None:
        self._warn(NO_DESCRIPTORS)
        body = json.dumps(ApiError(503, NO_DESCRIPTORS).body(""))
        reply = (
            "HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        )
        with client, suppress(OSError):
            if not self._tls:
                client.send(reply.encode())
                client.recv(1 << 16)  # Closing with a request unread would reset the connection.

    def _warn(self, reason: str) -> None:
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + 60
            log.warning("Turning connections away", reason=reason)
