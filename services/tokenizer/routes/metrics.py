"""GET /metrics. It answers in time for a scrape even when the engine does not."""

import asyncio
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from outrider.protocol.experts import ExpertLoad
from outrider.protocol.settings import Settings
from outrider.protocol.status import Status
from outrider.tokenizer.errors import ApiError
from outrider.tokenizer.frontend import frontend
from outrider.tokenizer.handover.instances import State
from outrider.tokenizer.observing.metrics import Metrics
from outrider.tokenizer.routes.health import check_health

PATIENCE_S = 4
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def route(settings: Settings) -> Handler:
    async def scrape(request: web.Request) -> web.Response:
        healthy, statuses, loads = False, list[Status](), list[ExpertLoad]()
        prefills: dict[str, bool] = {}
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(PATIENCE_S):
                front = frontend(request)
                prefills = {i.url: i.state is State.UP for i in front.engine.prefills.instances}
                statuses.append(await front.engine.status())
                check_health(front, statuses[0])
                healthy = True
                if settings.placement.layers:
                    loads.append((await front.engine.expert_report()).load)
        text = await asyncio.to_thread(Metrics(settings, healthy, statuses, loads, prefills).text)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE})

    return scrape
