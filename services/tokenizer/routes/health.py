"""Three questions: does this process answer, should it get requests now, and is the server well."""

from aiohttp import web

from outrider.protocol.control import Role
from outrider.protocol.status import Status
from outrider.tokenizer.engine import wait_for
from outrider.tokenizer.errors import STOPPING, ApiError
from outrider.tokenizer.frontend import Frontend, frontend


async def live(_: web.Request) -> web.Response:
    return web.Response()


async def ready(request: web.Request) -> web.Response:
    (front := frontend(request)).engine.outage.check(0)
    check_health(front, status := await front.engine.status(probe=True))
    if status.paused:
        raise ApiError(503, "generation is paused; POST /continue_generation")
    return web.Response()


async def health(request: web.Request) -> web.Response:
    """It waits for a restart, as a request would, so that a prober does not interrupt one."""
    outage = (front := frontend(request)).engine.outage
    await wait_for(lambda: not outage.reason, front.settings.health_check_timeout - outage.seconds)
    check_health(front, await front.engine.status(probe=True))
    return web.Response()


def check_health(front: Frontend, status: Status) -> None:
    """Another tokenizer's state is no matter to this one's clients."""
    limit_s = front.settings.health_check_timeout
    if front.engine.draining.is_set():
        raise ApiError(503, STOPPING)
    if status.step_age_s > limit_s:
        raise ApiError(503, f"the worker has been on one step for {status.step_age_s:.0f} s")
    for each in status.processes:
        if each.silent_s > limit_s and each.process.role is not Role.TOKENIZER:
            name = f"{each.process.role} {each.process.rank}"
            raise ApiError(503, f"{name} has been silent for {each.silent_s:.0f} s")
    front.engine.outage.check(0)
