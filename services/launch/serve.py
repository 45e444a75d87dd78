"""`outrider serve`: every service on the first host, and only workers on any other."""

from collections.abc import Sequence
from typing import NoReturn

import structlog

from outrider.config.arguments import Arguments
from outrider.config.hosts import launchers, remote_endpoints
from outrider.config.roles import shared_flags
from outrider.launch.command_line import read_command_line
from outrider.launch.launcher import Launcher
from outrider.launch.settling import settle
from outrider.protocol.control import Role

log = structlog.get_logger()


def serve(words: Sequence[str]) -> NoReturn:
    serve_with(words, read_command_line(words))


def serve_with(words: Sequence[str], args: Arguments) -> NoReturn:
    launcher = Launcher(args)
    place, remote = launchers(args), remote_endpoints(args)
    if not place.index:
        for endpoint in remote:
            log.info("Other launchers join here", address=endpoint.address)
        launcher.take_http_port()
    settings = settle(words, args)
    ranks = {Role.WORKER: place.ranks(settings.topology.ranks)}  # They take longest to start.
    if place.index:
        log.info("Joining the first host", address=remote[0].address, ranks=[*ranks[Role.WORKER]])
    else:
        ranks[Role.TOKENIZER] = range(settings.tokenizer_worker_num)
        ranks[Role.DETOKENIZER] = range(settings.detokenizer_worker_num)
        ranks[Role.SCHEDULER] = range(1)
    launcher.run(settings, shared_flags(args), remote, ranks)
