"""The routes that describe and steer the server."""

import asyncio
import time
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from outrider.protocol.drafters import HeadSpec
from outrider.protocol.recovery import Dump
from outrider.protocol.requests import Flush
from outrider.protocol.settings import Settings
from outrider.protocol.status import PageCounts
from outrider.tokenizer.bodies import Json, read_object, typed
from outrider.tokenizer.errors import ApiError, invalid
from outrider.tokenizer.frontend import Frontend, frontend
from outrider.tokenizer.replies import json_reply
from outrider.tokenizer.routes.generate import WEIGHT_VERSION

DUMPING_S = 120

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=3600)]


class AbortFields(msgspec.Struct):
    rid: str = ""
    abort_all: bool = False


class PauseFields(msgspec.Struct):
    mode: Literal["abort", "in_place"] = "abort"


async def models(request: web.Request) -> web.Response:
    return json_reply({"object": "list", "data": [_card(frontend(request))]})


async def model(request: web.Request) -> web.Response:
    card = _card(frontend(request))
    if (name := request.match_info["name"]) != card["id"]:
        raise ApiError(404, f"the model {name[:200]!r} is not served", "model", "model_not_found")
    return json_reply(card)


def _card(front: Frontend) -> Json:
    return {
        "id": front.settings.served_model_name,
        "object": "model",
        "created": front.started_at,
        "owned_by": "outrider",
        "root": front.settings.model_path,
        "max_model_len": front.max_tokens,
    }


async def model_info(request: web.Request) -> web.Response:
    settings = frontend(request).settings
    return json_reply(
        {
            "model_path": settings.model_path,
            "tokenizer_path": settings.tokenizer_path,
            "served_model_name": settings.served_model_name,
            "is_generation": True,
            "weight_version": WEIGHT_VERSION,
            "model_type": settings.model.model_type,
            "architectures": [settings.model.architecture],
        }
    )


async def server_info(request: web.Request) -> web.Response:
    front = frontend(request)
    status, groups = await front.engine.status(), front.capacity.cache_groups
    counts = [_summed(pools) for pools in zip(*(g.kv for g in status.dp_groups), strict=True)]
    topology = front.settings.topology
    tokens = groups.full.pages * front.settings.page_size
    return json_reply(
        {
            **msgspec.structs.asdict(front.settings),
            "kernel_variant": front.capacity.kernel_variant,
            "max_total_tokens": tokens,
            "max_total_num_tokens": tokens,
            **msgspec.structs.asdict(topology),
            "dp_size": topology.dp_groups,
            "enable_dp_attention": topology.attn_dp_size > 1,
            **_speculative_flags(front.settings),
            "disaggregation_mode": front.settings.engine_type.replace("unified", "null"),
            "prefill_instances": prefill_instances(front),
            "processes": [msgspec.structs.asdict(each.process) for each in status.processes],
            "kv": {name: sum(group[name] for group in counts) for name in counts[0]},
            "kv_groups": [
                {
                    "window": getattr(cache, "window", None),
                    "token_bytes": cache.token_bytes,
                    **group,
                }
                for cache, group in zip(groups.in_order, counts, strict=True)
            ],
            "internal_states": [
                {
                    "last_gen_throughput": group.logged_tokens_per_s,
                    "avg_spec_accept_length": 1
                    + sum(group.work.accepted) / max(1, group.work.decode_rows),
                    "num_running_reqs": group.running,
                    "num_waiting_reqs": group.waiting,
                    "num_retracted_reqs": group.work.preemptions,
                }
                for group in status.dp_groups
            ],
        }
    )


def prefill_instances(front: Frontend) -> list[Json]:
    return [
        {"url": each.url, "state": each.state, "reason": each.reason, "requests": len(each.orders)}
        | {"other_requests": each.others}
        for each in front.engine.prefills.instances
    ]


def _summed(pools: Sequence[PageCounts]) -> dict[str, int]:
    return {name: sum(getattr(p, name) for p in pools) for name in PageCounts.__struct_fields__}


def _speculative_flags(settings: Settings) -> Json:
    drafter, steps = settings.drafter, settings.speculation.most
    values = {
        "speculative_algorithm": drafter.__struct_config__.tag,
        "speculative_draft_model_path": drafter.path if isinstance(drafter, HeadSpec) else None,
        "speculative_num_steps": steps,
        "speculative_num_draft_tokens": steps + 1,
        "speculative_eagle_topk": 1,
    }
    return values if steps else dict.fromkeys(values)


async def loads(request: web.Request) -> web.Response:
    found, wanted = await _loads(frontend(request)), request.query.get("dp_rank", "")
    if wanted and not (found := [load for load in found if str(load["dp_rank"]) == wanted]):
        raise invalid("dp_rank", "there is no such DP group")
    return json_reply({"loads": found})


async def old_loads(request: web.Request) -> web.Response:
    def renamed(load: Json) -> Json:
        requests = load["num_running_reqs"] + load["num_waiting_reqs"]
        return load | {"num_reqs": requests, "num_tokens": load["num_total_tokens"]}

    return json_reply(list(map(renamed, await _loads(frontend(request)))))


async def _loads(front: Frontend) -> list[Json]:
    found, size = [], front.settings.page_size
    for rank, group in enumerate((await front.engine.status()).dp_groups):
        kv = group.kv[0]
        used = kv.total_pages - kv.free_pages - kv.cached_pages
        found.append(
            {
                "dp_rank": rank,
                "num_running_reqs": group.running,
                "num_waiting_reqs": group.waiting,
                "num_used_tokens": used * size,
                "num_total_tokens": used * size + group.waiting_tokens,
                "max_total_num_tokens": kv.total_pages * size,
                "max_running_requests": front.settings.max_running_requests,
                "token_usage": used / kv.total_pages,
                "gen_throughput": group.rates.tokens_per_s,
                "cache_hit_rate": group.rates.cache_hit_rate,
            }
        )
    return found


async def pause(request: web.Request) -> web.Response:
    engine = frontend(request).engine
    fields = typed(await read_object(request) if request.can_read_body else {}, PauseFields)
    await engine.pause(True)
    if fields.mode == "abort":
        await engine.abort("")
    return json_reply({"status": "ok", "message": "Generation is paused."})


async def resume(request: web.Request) -> web.Response:
    await frontend(request).engine.pause(False)
    return json_reply({"status": "ok", "message": "Generation goes on."})


async def dump(request: web.Request) -> web.Response:
    (dumped,) = await frontend(request).engine.questions.ask(Dump, DUMPING_S)
    if dumped.problem:
        raise ApiError(500, dumped.problem)
    return json_reply({"path": dumped.path})


def refused(reason: str) -> Handler:
    async def refuse(request: web.Request) -> web.Response:
        raise ApiError(400, f"{request.path} is not supported: {reason}")

    return refuse


async def flush_cache(request: web.Request) -> web.Response:
    engine = frontend(request).engine
    try:
        timeout = msgspec.convert(request.query.get("timeout", 0), _Seconds, strict=False)
    except msgspec.ValidationError:
        raise invalid("timeout", "expected seconds, from 0 to 3600") from None
    deadline = time.monotonic() + timeout
    while busy := sum(g.running + g.waiting for g in (await engine.status()).dp_groups):
        if time.monotonic() >= deadline:
            raise ApiError(400, f"the cache is not flushed while requests run ({busy} now)")
        await asyncio.sleep(0.02)
    engine.send(Flush())
    await engine.status()
    return web.Response(text="Cache flushed.\n")


async def abort_request(request: web.Request) -> web.Response:
    engine = frontend(request).engine
    fields = typed(await read_object(request), AbortFields)
    if not (fields.rid or fields.abort_all):
        raise invalid("rid", "is required, unless abort_all is true")
    await engine.abort("" if fields.abort_all else fields.rid)
    return web.Response()
