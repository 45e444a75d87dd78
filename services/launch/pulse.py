"""A service's sign of life. Its main loop gives it, so a stuck service gives none."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil

from outrider.protocol.status import BEAT_S, Beat


class Pulse:
    def __init__(self, tell_launcher: Callable[[], None]) -> None:
        self._tell_launcher = tell_launcher
        self._process = psutil.Process()
        self._next = 0.0

    def due(self) -> list[Beat]:
        """A beat for the scheduler, if it is time for one."""
        if (now := time.monotonic()) < self._next:
            return []
        self._next = now + 0.9 * BEAT_S  # So that a loop that waits for `BEAT_S` misses none.
        self._tell_launcher()
        return [Beat(self._process.memory_info().rss, time.process_time())]

    @contextmanager
    def kept(self) -> Iterator[None]:
        """While the main loop waits for another service, which is no fault of this one."""
        over = threading.Event()

        def keep() -> None:
            while not over.wait(BEAT_S / 2):
                self._tell_launcher()

        threading.Thread(target=keep, daemon=True).start()
        try:
            yield
        finally:
            over.set()
