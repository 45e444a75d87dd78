"""What every route that generates does between its jobs and its reply."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from aiohttp import web

from outrider.tokenizer.bodies import Json, typed
from outrider.tokenizer.body_budget import release_reservations
from outrider.tokenizer.frontend import frontend
from outrider.tokenizer.generation import Generation
from outrider.tokenizer.jobs import Job
from outrider.tokenizer.observing.observer import VISIT
from outrider.tokenizer.replies import KEEP_ALIVE_S, StreamFields
from outrider.tokenizer.reply_size import within_limits


@contextmanager
def generating(request: web.Request, body: Json, jobs: Sequence[Job]) -> Iterator[Generation]:
    """Checks the reply's size and submits the jobs. Their outputs last until the block ends."""
    front, visit = frontend(request), request[VISIT]
    with closing(visit.generation.spool):
        default_s = front.settings.sse_keep_alive_interval
        request[KEEP_ALIVE_S] = typed(body, StreamFields).keep_alive_s(default_s)
        jobs, share = within_limits(jobs), front.shares.read(request, body)
        with front.engine.generate(jobs, share, visit) as generation:
            release_reservations(request)
            yield generation
