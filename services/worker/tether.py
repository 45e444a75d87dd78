"""A worker's link to the scheduler, watched even while its main thread waits in a collective."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import zmq

from outrider.launch.connecting import connect, leaving_if_drained
from outrider.launch.contract import ServiceContext

LOOK_S = 0.25
GRACE_S = 3.0  # For a step to end by itself, once the epoch has.


class Tether:
    """Ranks that all come to rest have passed the same collectives, and so can go on together.

    One that does not is waiting for a peer that has failed, and only its own end frees it.
    """

    def __init__(self, context: ServiceContext) -> None:
        self._context = context
        self._sockets = zmq.Context()
        self.scheduler = connect(context, self._sockets, again=False)
        self._link = threading.Lock()  # The main thread's, unless it is away.
        self._link.acquire()
        self._returns = 0
        if context.settings.topology.tp_size > 1:
            threading.Thread(target=self._watch, daemon=True).start()

    @contextmanager
    def away(self) -> Iterator[None]:
        """Around whatever may wait for other ranks. The link must not be used within."""
        self._link.release()
        try:
            yield
        finally:
            self._link.acquire()
            self._returns += 1

    def reconnect(self) -> None:
        self.scheduler.close()
        with self._context.pulse.kept(), leaving_if_drained(self._context):
            self.scheduler = connect(self._context, self._sockets, again=True)

    def _watch(self) -> None:
        while True:
            time.sleep(LOOK_S)
            with self._link:
                lost, returns = self.scheduler.is_lost(), self._returns
            if lost:
                time.sleep(GRACE_S)
                if returns == self._returns:
                    self._context.fail(self.scheduler.loss)
