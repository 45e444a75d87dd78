"""Finding the request that makes steps fail: counting its faults, and then running it alone."""

from dataclasses import dataclass

from outrider.scheduler.groups import Group
from outrider.scheduler.requests import Request, RowTable

STRIKES_TO_RUN_ALONE = 2
CLEARING_TOKENS = 2  # That clear a request: one from its prefill, and one from a decode step.


@dataclass(frozen=True, slots=True)
class Blame:
    present: tuple[int, ...]  # The keys of the requests in the step that failed.
    convicted: tuple[int, ...]  # That of the one that ran alone in it, on trial.


@dataclass(frozen=True, slots=True)
class Strike:
    """The failed steps that a request was in, without decoding in between."""

    count: int
    length: int  # Its tokens at the last of them.

    def stands_for(self, request: Request) -> bool:
        """Whether the request, which is waiting, has yet to decode since."""
        return len(request.tokens) < self.length + CLEARING_TOKENS


class Trials:
    def __init__(self, groups: list[Group], table: RowTable) -> None:
        self.suspects: dict[int, Group] = {}  # By key. The first is on trial.
        self._groups = groups
        self._table = table

    def make_way(self) -> list[tuple[Group, list[Request]]]:
        """Sends all but the one on trial back to the queue. Gives it, if it has yet to start."""
        table = self._table
        for key, group in list(self.suspects.items()):
            if key in group.waiting.requests:
                for each in self._groups:
                    each.requeue_all()
                return [(group, [group.waiting.requests[key]])]
            if key in table.slot_of and self._made(table.slot_of[key]) < CLEARING_TOKENS:
                return [(group, [])]
            del self.suspects[key]
        return []

    def _made(self, slot: int) -> int:
        return int(self._table.length[slot]) - len(self._table.rows[slot].request.tokens)
