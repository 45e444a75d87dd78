"""Running suspects alone, so that a fault can be laid at one request's door."""

from outrider.scheduler.groups import Group
from outrider.scheduler.requests import Request, RowTable


class Trials:
    def __init__(self, groups: list[Group], table: RowTable, tokens: int) -> None:
        self.suspects: dict[int, Group] = {}  # By key. The first is on trial.
        self._groups = groups
        self._table = table
        self._tokens = tokens

    def make_way(self) -> list[tuple[Group, list[Request]]]:
        """Sends all but the one on trial back to the queue. Gives it, if it has yet to start."""
        table = self._table
        for key, group in list(self.suspects.items()):
            if key in group.waiting.requests:
                for each in self._groups:
                    each.requeue_all()
                return [(group, [group.waiting.requests[key]])]
            if key in table.slot_of and self._made(table.slot_of[key]) < self._tokens:
                return [(group, [])]
            del self.suspects[key]
        return []

    def _made(self, slot: int) -> int:
        return int(self._table.length[slot]) - len(self._table.rows[slot].request.tokens)
