"""Getting each request prefilled. The clock is here, so the scheduler's core needs none."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import aiohttp
import structlog

from outrider.launch.contract import ServiceContext
from outrider.logs import request_ids
from outrider.protocol.codec import Message, ProtocolError
from outrider.protocol.control import Capacity
from outrider.protocol.handover import Dropped, PrefillOrder, Recall, Shipped, Transferred
from outrider.protocol.requests import Submit
from outrider.protocol.scores import Scores
from outrider.protocol.settings import DecodeMode
from outrider.protocol.shipments import Fetch, Local, Shipment
from outrider.tokenizer.handover import terms
from outrider.tokenizer.handover.instances import (
    CONNECT_S,
    Caller,
    Failure,
    Instance,
    State,
    blocks_of,
)
from outrider.tokenizer.observing.tallies import Tallies

PROBE_S = 10.0
LANDING_S = 30.0  # From the end of a prefill until the last of its KV is in place.

log = structlog.get_logger()


class Prefills(Protocol):
    @property
    def handover(self) -> Local | Fetch: ...

    @property
    def instances(self) -> Sequence[Instance]: ...

    def reserved(self, submit: Submit, shipment: Shipment) -> None: ...

    def transferred(self, outcome: Transferred) -> None: ...

    def forget(self, key: int) -> None:
        """The scheduler will say no more of it."""

    async def watch(self) -> None:
        """For as long as the server runs."""


class OwnPrefills:
    handover = Local()
    instances = ()

    def reserved(self, submit: Submit, shipment: Shipment) -> None:
        raise ProtocolError("this is not a decode instance")

    def transferred(self, outcome: Transferred) -> None:
        raise ProtocolError("this is not a decode instance")

    def forget(self, key: int) -> None:
        pass

    async def watch(self) -> None:
        pass


@dataclass(frozen=True, slots=True)
class _Fetch:
    submit: Submit
    shipment: Shipment
    started: float = field(default_factory=time.monotonic)
    asked: list[Instance] = field(default_factory=list)
    loss: asyncio.Future[str] = field(default_factory=asyncio.Future)  # The last one's reason.


class RemotePrefills:
    handover = Fetch()

    def __init__(
        self,
        context: ServiceContext,
        mode: DecodeMode,
        capacity: asyncio.Future[Capacity],
        send: Callable[[Message], None],
        tallies: Tallies,
    ) -> None:
        self.instances = [Instance(url) for url in mode.prefill_urls]
        self._timeout_s = mode.timeout_s
        self._send = send
        self._tallies = tallies
        self._caller = asyncio.create_task(_caller(context, mode, capacity))
        self._fetches: dict[int, tuple[_Fetch, asyncio.Task[None]]] = {}

    def reserved(self, submit: Submit, shipment: Shipment) -> None:
        fetch = _Fetch(submit, shipment)
        self._fetches[submit.key] = fetch, asyncio.create_task(self._fetch(fetch))

    def transferred(self, outcome: Transferred) -> None:
        """Hanging up is what frees the request at a prefill instance that still has it."""
        if outcome.key in self._fetches:
            fetch, task = self._fetches.pop(outcome.key)
            task.cancel()
            if outcome.tokens:
                fetch.asked[-1].delivered()
                self._tallies.transferred(outcome, time.monotonic() - fetch.started)

    def forget(self, key: int) -> None:
        self.transferred(Transferred(key, 0, 0))

    async def watch(self) -> None:
        caller = await self._caller
        async with caller.http:
            await asyncio.gather(*(each.watch(caller, self._dropped) for each in self.instances))

    def _dropped(self, instance: Instance, dropped: Dropped) -> None:
        if dropped.key in self._fetches:
            fetch, _ = self._fetches[dropped.key]
            if fetch.asked[-1:] == [instance] and not fetch.loss.done():
                fetch.loss.set_result(dropped.reason)

    async def _fetch(self, fetch: _Fetch) -> None:
        submit = fetch.submit
        ids, answered = request_ids(submit.rid, submit.trace), False
        try:
            async with asyncio.timeout(self._timeout_s):
                self._send(Shipped(submit.key, await self._order(fetch)))
                answered = True
                await asyncio.wait([fetch.loss], timeout=LANDING_S)
            late = f"its KV did not arrive within {LANDING_S:g} s of its prefill"
            reason = fetch.loss.result() if fetch.loss.done() else late
        except TimeoutError:
            reason = (
                f"its KV did not arrive within {self._timeout_s:g} s (--disaggregation-timeout)"
            )
        except Failure as failure:
            reason = str(failure)
        except Exception as error:  # A fault here must not leave the request waiting for ever.
            log.exception("A hand-over failed", **ids)
            reason = type(error).__name__
        if answered:
            fetch.asked[-1].lost(reason)
        log.warning(
            "No prefill instance served a request, so it is prefilled here", reason=reason, **ids
        )
        self._tallies.not_transferred(answered)
        self._send(Recall(submit.key))

    async def _order(self, fetch: _Fetch) -> Scores:
        """From the cheapest instance, and from the next if that fails."""
        submit, shipment = fetch.submit, fetch.shipment
        caller, blocks = await self._caller, blocks_of(submit.prompt, submit.cache_salt)
        details = submit.score_from, submit.sampling.top_logprobs, submit.steering.scored_ids
        share = submit.cache_salt, submit.user, submit.priority
        order = PrefillOrder(submit.rid, submit.prompt, *details, *share, shipment)
        failures: dict[Instance, str] = {}
        while hopeful := [
            instance
            for instance in self.instances
            if instance not in failures and instance.state in (State.UP, State.ABSENT)
        ]:
            fetch.asked.append(instance := min(hopeful, key=lambda each: each.cost(blocks)))
            try:
                scores = (await instance.prefill(caller, order, blocks, submit.trace)).scores
                if scores.token_ids.tolist() == submit.prompt[submit.score_from :].tolist():
                    return scores
                failures[instance] = "it scored other tokens than the prompt's"
            except Failure as failure:
                failures[instance] = str(failure)
        raise Failure("; ".join(f"{i.url}: {failures.get(i, i.reason)}" for i in self.instances))


def open_prefills(
    context: ServiceContext,
    capacity: asyncio.Future[Capacity],
    send: Callable[[Message], None],
    tallies: Tallies,
) -> Prefills:
    if isinstance(mode := context.settings.disaggregation, DecodeMode):
        return RemotePrefills(context, mode, capacity, send, tallies)
    return OwnPrefills()


async def _caller(
    context: ServiceContext, mode: DecodeMode, loading: asyncio.Future[Capacity]
) -> Caller:
    capacity, launch = await loading, context.launch
    guard = {"Authorization": f"Bearer {launch.api_keys[0]}"} if launch.api_keys else {}
    http = aiohttp.ClientSession(
        # A kept connection or address would outlive the instance that it led to.
        connector=aiohttp.TCPConnector(force_close=True, use_dns_cache=False, limit=0),
        timeout=aiohttp.ClientTimeout(connect=CONNECT_S),
        headers={"Content-Type": terms.CONTENT_TYPE, **guard},
    )
    agreed, probe_s = terms.agreed(launch.settings, capacity), min(PROBE_S, mode.timeout_s)
    return Caller(http, agreed, launch.cluster_key, capacity.kernel_variant, probe_s)
