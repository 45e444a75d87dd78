"""Telling a slow service from a hung one, on a clock that the test moves."""

import socket
import threading
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from outrider.errors import UserError
from outrider.launch import wards
from outrider.launch.contract import Assignment
from outrider.launch.reports import Stopped
from outrider.protocol.control import Role
from outrider.protocol.steps import Plan
from outrider.worker import epochs


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    for module in wards, epochs:
        monkeypatch.setattr(module, "time", clock)
    return clock


def test_a_worker_beats_between_steps_however_long_they_are(clock, monkeypatch):
    def launch(_):
        clock.now += 5
        return Mock()

    context, tether = Mock(draining=threading.Event()), Mock(away=nullcontext)
    context.process.rank, context.settings.topology.group_size = 0, 1
    context.pulse.due = lambda: beats.append(clock.now) or []
    scheduler, beats = tether.scheduler, []
    scheduler.sockets, scheduler.is_lost.return_value = (), True
    scheduler.take.side_effect = [Mock(Plan, header=Mock(), admit=())] * 3 + [None]
    monkeypatch.setattr(epochs, "wait_for_any", Mock())
    runner, courier = Mock(grammars=Mock(answers=list)), Mock(sockets=(), work=list)
    epochs.Epoch(context, tether, runner, courier, Mock(launch=launch)).serve(on_probation=True)
    assert beats == [1000, 1005, 1010, 1015]


@pytest.fixture
def ward(clock, monkeypatch):
    """Of a scheduler that has just started, and whose end of the lifeline is `ward.peer`."""
    monkeypatch.setattr(wards, "Service", Mock())
    monkeypatch.setattr(wards.Ward, "_is_stopped", lambda *_: False)
    launch = Mock(settings=Mock(watchdog_timeout=300, max_restarts=2))
    ward = wards.Ward([Assignment(Role.SCHEDULER, 0, launch, "", 0)])
    ours, ward.peer = socket.socketpair()
    with ours, ward.peer:
        ward.lifeline = Mock(fileno=ours.fileno)
        ward.started(ward.lifeline, 1)
        yield ward


def test_a_service_is_not_hung_while_its_reports_lie_unread(ward, clock):
    clock.now += 100
    assert "was silent" in ward.hung()
    ward.peer.send(b"\n")
    assert not ward.hung()


@pytest.mark.parametrize("works_s", [0, 20])
def test_hanging_after_each_start_is_a_crash_loop(ward, clock, works_s):
    with nullcontext() if works_s else pytest.raises(UserError, match="2 restarts in a row"):
        for _ in range(3):
            ward.heard[ward.lifeline] += works_s
            clock.now += 100
            ward.restart_later(Stopped(ward.hung()), dispensable=False)
            ward.started(ward.lifeline, 1)
