"""What a recording holds after its snapshot: all that happened to the core, in order."""

from msgspec import Struct

from outrider.protocol.requests import Submit
from outrider.protocol.steps import Plan, Result
from outrider.scheduler.core import Core
from outrider.scheduler.events import Arrival, Order


class Planned(Struct, frozen=True, array_like=True, tag="Planned"):
    """The core was asked for plans. It is entered first and then filled, in case that fails."""

    plans: dict[int, Plan]  # By DP group.
    admitted: list[tuple[int, int, int]]  # The DP group, slot and key of each request admitted.

    def fill(self, core: Core) -> None:
        self.plans.update(core.plan())
        for dp_group, plan in self.plans.items():
            for admit in plan.admit:
                group = core.groups[dp_group]
                key = group.rows[group.first_slot + admit.slot].request.submit.key
                self.admitted.append((dp_group, admit.slot, key))


class Trimmed(Struct, frozen=True, array_like=True, tag="Trimmed"):
    """The workers were told to give back the memory of free pages."""


Entry = Submit | Order | Result | Planned | Trimmed


def as_entry(event: Arrival | Order) -> Entry:
    """Drops an arrival's page hashes, which a recording keeps apart since they go on growing."""
    return event.submit if isinstance(event, Arrival) else event
