"""All that happens to the core, apart from results."""

from dataclasses import dataclass

from outrider.protocol.base import Count, Positive, Tagged
from outrider.protocol.handover import Awaiting, Landed, Recall, Shipped
from outrider.protocol.recovery import Cause
from outrider.protocol.requests import Abort, Flush, Pause, Stop, Submit
from outrider.protocol.steering import Prepared
from outrider.scheduler.limits import Limits
from outrider.scheduler.pages import PageHashes


@dataclass(frozen=True, slots=True)
class Arrival:
    submit: Submit
    hashes: PageHashes  # A recording without tokens has them in their place.

    @staticmethod
    def of(submit: Submit, limits: Limits) -> "Arrival":
        return Arrival(submit, PageHashes(submit.cache_salt, limits.page_size))


class Probe(Tagged, frozen=True):
    """The replica's next step is one of padding, unless it has a step to take anyway."""

    replica: Count


class ReplicaLost(Tagged, frozen=True):
    """Its ranks take no more steps and their KV is gone. Its requests move or wait."""

    replica: Count
    cause: Cause
    reason: str  # For a request that failed alone. It may quote an exception.


class ReplicaJoined(Tagged, frozen=True):
    """Its ranks are back, with empty caches."""

    replica: Count
    pages: tuple[Positive, ...]  # What they have, in each cache group.


class ReplicaOverdue(Tagged, frozen=True):
    """It has been down, or in one step, for too long for requests to go on waiting for it."""

    replica: Count
    reason: str


# A recording stores these as they are, so their names and layouts are part of its format.
Order = (
    Stop | Abort | Prepared | Flush | Pause | Awaiting | Landed | Shipped | Recall
    | Probe | ReplicaLost | ReplicaJoined | ReplicaOverdue
)  # fmt: skip
Event = Arrival | Order
