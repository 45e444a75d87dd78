"""The experts' loads and placement. Either reply can be given to `--init-expert-location`."""

from aiohttp import web

from outrider.balancing.files import Expected, loads_file, placement_file
from outrider.protocol.experts import ExpertReport
from outrider.tokenizer.errors import ApiError
from outrider.tokenizer.frontend import frontend
from outrider.tokenizer.replies import json_reply


async def load(request: web.Request) -> web.Response:
    report, expected = await _report(request)
    by_set = report.load.by_set.reshape(len(expected.layers), -1).tolist()
    return json_reply({**loads_file(report.load.by_expert, expected), "ep_rank_count": by_set})


async def location(request: web.Request) -> web.Response:
    report, expected = await _report(request)
    return json_reply(placement_file(report.placement, expected))


async def _report(request: web.Request) -> tuple[ExpertReport, Expected]:
    front = frontend(request)
    if not front.settings.placement.layers:
        raise ApiError(
            400,
            "experts are counted only in a model that has them, with --ep-size or "
            "--expert-distribution-recorder-mode stat",
        )
    return await front.engine.expert_report(), Expected.of(front.settings)
