"""What the core has to tell the detokenizer."""

import numpy as np

from outrider.protocol.base import Int32, Int64
from outrider.protocol.outputs import Notice, Tokens
from outrider.protocol.scores import Scores


class Outbox:
    def __init__(self) -> None:
        self._notices: list[Notice] = []
        self._messages: list[Tokens] = []

    def notify(self, notice: Notice) -> None:
        self._notices.append(notice)

    def forward(
        self, keys: Int64, counts: Int32, drafted: Int32, accepted: Int32, scores: Scores
    ) -> None:
        self._messages.append(Tokens(self._take_notices(), keys, counts, drafted, accepted, scores))

    def take(self) -> list[Tokens]:
        if self._notices:
            none, keys = np.empty(0, np.int32), np.empty(0, np.int64)
            self._messages.append(
                Tokens(self._take_notices(), keys, none, none, none, Scores.join([]))
            )
        messages, self._messages = self._messages, []
        return messages

    def _take_notices(self) -> tuple[Notice, ...]:
        notices, self._notices = tuple(self._notices), []
        return notices
