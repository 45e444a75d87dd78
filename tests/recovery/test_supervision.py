"""What the launcher restarts, and when it gives up."""

import os
import signal

from tests.support.server import Server, wait_until


def test_a_dead_worker_restarts_only_its_own_replica(tiny):
    with Server(tiny, "--dp-size", 2) as server:
        spared, struck = (server.pid_of("worker", rank) for rank in range(2))
        os.kill(struck, signal.SIGKILL)
        wait_until(lambda: server.lines("The worker is back"))
        wait_until(lambda: server.call("/ready").status == 200)
        assert server.pid_of("worker", 0) == spared and server.pid_of("worker", 1) != struck
        server.check_well()
