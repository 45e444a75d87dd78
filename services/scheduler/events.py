"""All that happens to the core, apart from results."""

from dataclasses import dataclass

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


@dataclass(frozen=True, slots=True)
class Probe:
    """The replica's next step is one of padding, unless it has a step to take anyway."""

    replica: int


@dataclass(frozen=True, slots=True)
class ReplicaLost:
    """Its ranks take no more steps and their KV is gone. Its requests move or wait."""

    replica: int
    cause: Cause
    reason: str  # For a request that failed alone. It may quote an exception.


@dataclass(frozen=True, slots=True)
class ReplicaJoined:
    """Its ranks are back, with empty caches."""

    replica: int
    pages: tuple[int, ...]  # What they have, in each cache group.


@dataclass(frozen=True, slots=True)
class ReplicaOverdue:
    """It has been lost for too long, so the requests that wait for it fail."""

    replica: int
    reason: str


Event = (
    Arrival | Stop | Abort | Prepared | Flush | Pause | Probe
    | Awaiting | Landed | Shipped | Recall
    | ReplicaLost | ReplicaJoined | ReplicaOverdue
)  # fmt: skip
