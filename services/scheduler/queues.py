"""The order in which a DP group's waiting requests are admitted.

Those that have lost a slot go first. Then priority decides, then the user with the fewest rows,
then the user who has gone longest without one, and last the order of arrival.
"""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import count, islice

from outrider.scheduler.requests import Request

# Waiting requests considered in one step, which bounds the cost of a long queue.
LOOKAHEAD = 256

_Line = OrderedDict[int, Request]  # By key.


class Queue:
    def __init__(self) -> None:
        self.requests: dict[int, Request] = {}
        self.tokens = 0  # Theirs.
        self._returned: _Line = OrderedDict()
        self._lines: dict[int, OrderedDict[str, _Line]] = {}  # By priority, then by user.
        self._rows: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self.requests)

    def add(self, request: Request) -> None:
        submit = request.submit
        self.requests[submit.key] = request
        self.tokens += len(request.tokens)
        lines = self._lines.setdefault(submit.priority, OrderedDict())
        lines.setdefault(submit.user, OrderedDict())[submit.key] = request

    def put_back(self, request: Request) -> None:
        key = request.submit.key
        self.requests[key] = self._returned[key] = request
        self.tokens += len(request.tokens)
        self._returned.move_to_end(key, last=False)

    def pop(self, key: int) -> Request:
        submit = (request := self.requests.pop(key)).submit
        self.tokens -= len(request.tokens)
        if not self._returned.pop(key, None):
            lines = self._lines[submit.priority]
            del lines[submit.user][key]
            if not lines[submit.user]:
                del lines[submit.user]
            if not lines:
                del self._lines[submit.priority]
        return request

    def count_row(self, request: Request, change: int) -> None:
        """It has taken a slot, or left one."""
        user = request.submit.user
        self._rows[user] += change
        if not self._rows[user]:
            del self._rows[user]
        if user in (lines := self._lines.get(request.submit.priority, OrderedDict())):
            lines.move_to_end(user)

    def in_turn(self) -> Iterator[Request]:
        """Each may be popped before the next is asked for."""
        return islice(self._in_turn(), LOOKAHEAD)

    def _in_turn(self) -> Iterator[Request]:
        yield from _front(self._returned)
        for priority in sorted(self._lines, reverse=True):
            lines = islice(self._lines[priority].items(), LOOKAHEAD + len(self._rows))
            places = count()
            turns = [(self._rows[user], next(places), _front(line)) for user, line in lines]
            heapq.heapify(turns)
            while turns:
                rows, _, line = heapq.heappop(turns)
                if request := next(line, None):
                    yield request
                    heapq.heappush(turns, (rows + 1, next(places), line))


def _front(line: _Line) -> Iterator[Request]:
    yield from list(islice(line.values(), LOOKAHEAD))
