"""The grammars that a DP group's ranks have compiled, or are compiling."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from outrider.protocol.requests import Submit
from outrider.protocol.steering import Discard, Prepare, Prepared
from outrider.scheduler.outbox import Outbox
from outrider.scheduler.snapshot import GrammarSnapshot, GrammarsSnapshot

IDLE_KEPT = 16  # An agent sends the same schema again at its next turn.


@dataclass(slots=True)
class _Grammar:
    ticket: int
    unanswered: int  # Ranks.
    keys: set[int] = field(default_factory=set)


class Grammars:
    def __init__(self, dp_group: int, ranks: int, outbox: Outbox) -> None:
        self._dp_group = dp_group
        self._ranks = ranks
        self._outbox = outbox
        self._known: dict[str, _Grammar] = {}
        self._compiling: dict[int, str] = {}  # By ticket.
        self._idle: dict[str, None] = {}  # Oldest first.

    def hold(self, submit: Submit) -> None:
        if not (text := submit.steering.grammar):
            return
        if text not in self._known:
            ticket = self._outbox.ticket()
            self._known[text], self._compiling[ticket] = _Grammar(ticket, self._ranks), text
            self._outbox.for_workers.append((self._dp_group, Prepare(ticket, text)))
        self._idle.pop(text, None)
        self._known[text].keys.add(submit.key)

    def is_ready(self, submit: Submit) -> bool:
        return not (text := submit.steering.grammar) or not self._known[text].unanswered

    def release(self, submit: Submit) -> None:
        if not (text := submit.steering.grammar):
            return
        (grammar := self._known[text]).keys.remove(submit.key)
        if grammar.keys:
            return
        if grammar.unanswered:
            self._discard(text)
            return
        self._idle[text] = None
        if len(self._idle) > IDLE_KEPT:
            self._discard(next(iter(self._idle)))

    def note(self, prepared: Prepared) -> Iterator[int]:
        """The keys of the requests that this dooms."""
        if text := self._compiling.get(prepared.ticket):
            grammar = self._known[text]
            if prepared.problem:
                yield from sorted(grammar.keys)
                return
            grammar.unanswered -= 1
            if not grammar.unanswered:
                del self._compiling[prepared.ticket]

    def snapshot(self) -> GrammarsSnapshot:
        known = [
            GrammarSnapshot(
                grammar=text,
                ticket=grammar.ticket,
                unanswered_ranks=grammar.unanswered,
                keys=sorted(grammar.keys),
            )
            for text, grammar in self._known.items()
        ]
        return GrammarsSnapshot(known=known, idle=list(self._idle))

    def restore(self, saved: GrammarsSnapshot) -> None:
        for each in saved.known:
            self._known[each.grammar] = _Grammar(each.ticket, each.unanswered_ranks, set(each.keys))
            if each.unanswered_ranks:
                self._compiling[each.ticket] = each.grammar
        self._idle = dict.fromkeys(saved.idle)

    def _discard(self, text: str) -> None:
        self._compiling.pop(self._known.pop(text).ticket, "")
        self._idle.pop(text, None)
        self._outbox.for_workers.append((self._dp_group, Discard(text)))
