"""All that happens to the core, apart from results."""

from dataclasses import dataclass

from outrider.protocol.handover import Awaiting, Landed, Recall, Shipped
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


Event = (
    Arrival | Stop | Abort | Prepared | Flush | Pause | Probe | Awaiting | Landed | Shipped | Recall
)
