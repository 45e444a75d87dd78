"""Thousands of connections at once, and running out of descriptors."""

import http.client
import json
import resource
import selectors
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support.programs import give_up
from tests.support.server import PATIENCE_S, Server, answer, events, generate_body, wait_until

CONNECTIONS, RUNNING, QUEUED = 2000, 64, 236
KINDS = "streamed", "unstreamed", "idle", "unread"
BODY = generate_body("Hello", 4)


@pytest.fixture(scope="module")
def crowded(tiny):
    """It starts with the usual soft limit on descriptors."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 2 * CONNECTIONS:
        give_up(f"a process may have only {hard} descriptors")
    flags = "--max-running-requests", RUNNING, "--max-queued-requests", QUEUED
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        with Server(tiny, "--context-length", 256, *flags) as server:
            resource.setrlimit(resource.RLIMIT_NOFILE, (2 * CONNECTIONS, hard))
            yield server
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def connect(server, stack):
    url = urlsplit(server.url)
    connection = http.client.HTTPConnection(url.hostname, url.port, PATIENCE_S)
    stack.callback(connection.close)
    connection.connect()
    return connection


def ask(connection, streams):
    body = json.dumps(BODY | {"stream": streams}).encode()
    connection.request("POST", "/generate", body, {"Content-Type": "application/json"})


def is_served(connection, streams, expected):
    """If not, it was refused cleanly."""
    with connection.getresponse() as response:
        if response.status != 200:
            assert (response.status, response.headers["Retry-After"]) == (503, "1")
            assert "--max-queued-requests" in response.read().decode()
            return False
        assert answer(list(events(response))[-1] if streams else json.load(response)) == expected
        return True


@contextmanager
def healthy_throughout(server):
    over = threading.Event()

    def probe():
        statuses = [server.call("/health").status]
        while not over.wait(0.05):
            statuses.append(server.call("/health").status)
        return set(statuses)

    with ThreadPoolExecutor() as pool:
        probing = pool.submit(probe)
        try:
            yield
        finally:
            over.set()
    assert probing.result() == {200}


def test_each_of_2000_connections_is_served_or_refused(crowded):
    expected = answer(crowded.json("/generate", BODY))
    tokenizer = psutil.Process(crowded.pid_of("tokenizer"))
    descriptors, logged = tokenizer.num_fds(), len(crowded.log().splitlines())
    crowded.json("/pause_generation", {"mode": "in_place"})  # So the queue surely fills.
    with ExitStack() as stack, healthy_throughout(crowded):
        crowd = [(KINDS[i % 4], connect(crowded, stack)) for i in range(CONNECTIONS)]
        wait_until(lambda: tokenizer.num_fds() > CONNECTIONS)
        asking = [(kind, connection) for kind, connection in crowd if kind != "idle"]
        for kind, connection in asking:
            ask(connection, kind != "unstreamed")
        refusals = len(asking) - RUNNING - QUEUED
        wait_until(lambda: count_answered(connection for _, connection in asking) >= refusals)
        crowded.json("/continue_generation", {})
        served = [is_served(c, k == "streamed", expected) for k, c in asking if k != "unread"]
        crowded.wait_idle()  # Those that do not read hold nothing up.
        served += [is_served(c, True, expected) for kind, c in asking if kind == "unread"]
        assert sum(served) == RUNNING + QUEUED
        for connection in [connection for kind, connection in crowd if kind == "idle"][::50]:
            ask(connection, False)
            assert is_served(connection, False, expected)
    wait_until(lambda: tokenizer.num_fds() <= descriptors)
    crowded.check_well()
    assert len(crowded.log().splitlines()) < logged + 50


def count_answered(connections):
    with selectors.DefaultSelector() as selector:
        for connection in connections:
            selector.register(connection.sock, selectors.EVENT_READ)
        return len(selector.select(0))


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux can limit another process")
def test_at_the_limit_on_descriptors_only_newcomers_are_turned_away(crowded):
    expected = answer(crowded.json("/generate", BODY))
    tokenizer = psutil.Process(crowded.pid_of("tokenizer"))
    descriptors, logged = tokenizer.num_fds(), len(crowded.log().splitlines())
    detokenizer = crowded.pid_of("detokenizer")
    limits = tokenizer.rlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        tokenizer.rlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        stack.callback(tokenizer.rlimit, resource.RLIMIT_NOFILE, limits)
        with ExitStack() as crowding:
            crowd = [connect(crowded, crowding) for _ in range(600)]
            wait_until(lambda: count_answered(crowd[-1:]))
            with http.client.HTTPResponse(crowd[-1].sock) as refusal:
                refusal.begin()
                assert (refusal.status, refusal.headers["Retry-After"]) == (503, "1")
                assert "ulimit -n" in json.load(refusal)["error"]["message"]
            assert 128 < tokenizer.num_fds() < 256
            psutil.Process(detokenizer).kill()  # A link to the next needs descriptors.
            ask(crowd[0], True)
            assert is_served(crowd[0], True, expected)
        wait_until(lambda: tokenizer.num_fds() <= descriptors)
        assert crowded.call("/health").status == 200
        crowded.check_well()
    assert crowded.pid_of("tokenizer") == tokenizer.pid
    assert len(crowded.log().splitlines()) < logged + 10
    assert len(crowded.lines("Turning connections away")) == 1
