"""A DP group's rows whose KV comes from a prefill instance.

Such a row has its slot and its pages, and is in no plan. It starts as a prefix hit once every rank
has its share and the prompt's scores have come.
"""

from dataclasses import dataclass, field

from outrider.protocol.handover import (
    Awaiting,
    Expect,
    Forget,
    Landed,
    Reserved,
    Shipped,
    Transferred,
)
from outrider.protocol.outputs import PromptScored
from outrider.protocol.shipments import Destination, Shipment
from outrider.scheduler.outbox import Outbox
from outrider.scheduler.requests import Row, RowTable
from outrider.scheduler.snapshot import ReceptionSnapshot, ReceptionsSnapshot


@dataclass(slots=True)
class Reception:
    row: Row
    expect: Expect
    destinations: dict[int, Destination] = field(default_factory=dict)  # By rank.
    sizes: list[int] = field(default_factory=list)  # Of each rank's share that has landed.
    shipped: bool = False

    @property
    def tokens(self) -> int:
        return self.expect.end - self.expect.starts[0]


class Receptions:
    def __init__(self, dp_group: int, ranks: int, outbox: Outbox) -> None:
        self.open: dict[int, Reception] = {}  # By key, as is the next.
        self.whole: dict[int, Reception] = {}  # Those that can start.
        self._dp_group = dp_group
        self._ranks = ranks
        self._outbox = outbox

    def begin(self, row: Row, expect: Expect) -> None:
        self.open[expect.key] = Reception(row, expect)
        self._outbox.for_workers.append((self._dp_group, expect))

    def note(self, event: Awaiting | Landed | Shipped) -> None:
        reception = self.open[event.key]
        request, expect = reception.row.request, reception.expect
        match event:
            case Awaiting(key, rank, destination):
                reception.destinations[rank] = destination
                if len(reception.destinations) == self._ranks:
                    places = tuple(reception.destinations[rank] for rank in range(self._ranks))
                    reserved = Reserved(Shipment(key, places, expect.starts, expect.end))
                    self._outbox.for_tokenizers.append((request.submit.origin, reserved))
            case Landed(size=size):
                reception.sizes.append(size)
            case Shipped(key, scores):
                reception.shipped = True
                if len(scores.token_ids):
                    request.score_from += len(scores.token_ids)
                    self._outbox.notify(request.submit, PromptScored(key, scores))
        if reception.shipped and len(reception.sizes) == self._ranks:
            self.whole[event.key] = reception

    def finish(self, key: int) -> None:
        reception = self.whole[key]
        self._close(Transferred(key, reception.tokens, sum(reception.sizes)))

    def abandon(self, key: int) -> None:
        self._outbox.for_workers.append((self._dp_group, Forget(key)))
        self._close(Transferred(key, 0, 0))

    def snapshot(self) -> ReceptionsSnapshot:
        receptions = [
            ReceptionSnapshot(
                expect=each.expect,
                destinations=each.destinations,
                sizes=each.sizes,
                shipped=each.shipped,
            )
            for each in self.open.values()
        ]
        return ReceptionsSnapshot(open=receptions, whole=list(self.whole))

    def restore(self, saved: ReceptionsSnapshot, table: RowTable) -> None:
        for each in saved.open:
            self.open[each.expect.key] = Reception(
                row=table.rows[table.slot_of[each.expect.key]],
                expect=each.expect,
                destinations=dict(each.destinations),
                sizes=list(each.sizes),
                shipped=each.shipped,
            )
        self.whole = {key: self.open[key] for key in saved.whole}

    def _close(self, outcome: Transferred) -> None:
        submit = self.open.pop(outcome.key).row.request.submit
        self.whole.pop(outcome.key, None)
        self._outbox.notify(submit, outcome)
        self._outbox.for_tokenizers.append((submit.origin, outcome))
