"""The outputs of one HTTP request, as they arrive.

Deltas are added to their choice whether or not the client is reading, so a slow reader holds up
nobody, and costs no more memory than its answer.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

from msgspec import Raw, json
from msgspec.structs import replace

from outrider.protocol.base import int32
from outrider.protocol.markup import Call, Content, Markup, Part
from outrider.protocol.outputs import Delta, Failed, Logprob, Running, Stage, State, Usage
from outrider.protocol.recovery import STRIKES_TO_RUN_ALONE
from outrider.protocol.requests import Delivered, Submit
from outrider.protocol.shipments import Local
from outrider.tokenizer.errors import ApiError
from outrider.tokenizer.jobs import Job


@dataclass(frozen=True, slots=True)
class Piece:
    """A stretch of a choice's output."""

    text: str
    token_ids: list[int]
    logprobs: list[Logprob]
    draft_marks: list[bool]
    parts: list[Part]  # The text again, parsed.
    calls_before: int
    first: bool  # It begins the output.


class Choice:
    """Keeps its `Submit` and all that came back, which is enough to submit it again."""

    def __init__(self, index: int, job: Job, submit: Submit, generation: "Generation") -> None:
        self.index = index
        self.job = job
        self.submit = submit
        self.arrived = generation.arrived
        self.started = self.first_token = self.last_token = time.monotonic()  # Until there is one.
        self.stages: Sequence[Stage] = ()
        self.state: State = Running()
        self.usage = Usage(0, 0, 0, 0, 0, 0, 0, 0, 0)
        self.prompt_logprobs: list[Logprob] = []
        self.generation = generation
        self.calls = 0
        self.strikes = 0  # Faults that it was present at, since it last decoded.
        self.aborted = False
        self._earlier: list[Usage] = []  # As of its last attempt.
        self._id = submit.key
        self._parsed = job.rules.markup != Markup.none()
        self._parts: list[Part] = []
        self._texts: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: list[Logprob] = []
        self._draft_marks: list[bool] = []
        self._taken = (0, 0, 0, 0)  # Texts, tokens, parts and calls.

    @property
    def running(self) -> bool:
        return isinstance(self.state, Running)

    def add(self, delta: Delta, now: float) -> None:
        if delta.token_ids:
            self.last_token = now
            if not self._token_ids:
                self.first_token, self.generation.begun = now, True
        self._texts.append(delta.text)
        for part in delta.parts:
            if not (isinstance(part, Call) and self.calls and self.job.one_call):
                self._parts.append(part)
                self.calls += isinstance(part, Call)
        self._token_ids += delta.token_ids
        self._logprobs += delta.logprobs
        self._draft_marks += delta.draft_marks
        self.prompt_logprobs += delta.prompt_logprobs
        self.usage, self.state = delta.usage, delta.state
        for earlier in self._earlier:
            self.usage = _continued(earlier, delta.usage)
        if delta.usage.decode_steps:
            self.strikes = 0
        self.generation.touch(self)

    def end(self, state: State) -> None:
        self._texts.append("")
        self.state = state
        self.generation.touch(self)

    def resume(self, key: int) -> None:
        """Its next attempt goes on from what has been delivered."""
        submit = replace(self.submit, key=key, suspect=self.strikes >= STRIKES_TO_RUN_ALONE)
        if self._token_ids:  # The prompt's logprobs came with the first.
            self._earlier = [self.usage]
            delivered = Delivered(int32(self._token_ids), sum(map(len, self._texts)))
            submit = replace(submit, delivered=delivered, handover=Local())
            submit = replace(submit, score_from=len(submit.prompt))
        self.submit = submit

    def settle(self, stages: Sequence[Stage]) -> None:
        """Nothing more will come for it."""
        self.stages = stages
        self.generation.count_settled()

    def call_id(self, number: int) -> str:
        return f"{self._id:x}{number:03x}"

    def whole(self) -> Piece:
        return self._since(0, 0, 0, 0)

    def take_new(self) -> Piece:
        start = self._taken
        self._taken = len(self._texts), len(self._token_ids), len(self._parts), self.calls
        return self._since(*start)

    def _since(self, texts: int, tokens: int, parts: int, calls: int) -> Piece:
        text = "".join(self._texts[texts:])
        per_token = self._token_ids[tokens:], self._logprobs[tokens:], self._draft_marks[tokens:]
        parsed: list[Part] = self._parts[parts:] if self._parsed or not text else [Content(text)]
        return Piece(text, *per_token, parsed, calls, first=not texts)


def _continued(earlier: Usage, now: Usage) -> Usage:
    summed = "preemptions", "decode_steps", "drafted", "accepted"
    return replace(
        now,
        cached_tokens=earlier.cached_tokens,
        transferred_tokens=earlier.transferred_tokens,
        **{name: getattr(earlier, name) + getattr(now, name) for name in summed},
    )


class Generation:
    def __init__(self) -> None:
        self.arrived = time.monotonic()
        self.choices: list[Choice] = []
        self.begun = False  # Whether any token has come.
        self._settled = 0
        self._followers: list[Callable[[], None]] = []
        self._changed: dict[int, Choice] = {}
        self._wake = asyncio.Event()

    def touch(self, choice: Choice) -> None:
        self._changed[choice.index] = choice
        self._wake.set()

    def count_settled(self) -> None:
        self._settled += 1
        while self._followers and self._settled == len(self.choices):
            self._followers.pop()()

    def when_settled(self, follower: Callable[[], None]) -> None:
        """At once, unless the client left early and the engine has yet to let go."""
        if self._settled == len(self.choices):
            follower()
        else:
            self._followers.append(follower)

    async def changes(self) -> AsyncIterator[Choice]:
        """Each choice whenever it has news, the last time with its end. Raises if one fails."""
        unfinished = len(self.choices)
        while unfinished:
            while not self._changed:
                self._wake.clear()
                await self._wake.wait()
            choice = self._changed.pop(next(iter(self._changed)))
            if isinstance(choice.state, Failed):
                raise ApiError(choice.state.status, choice.state.message)
            unfinished -= not choice.running
            yield choice

    async def finished(self) -> list[Choice]:
        async for _ in self.changes():
            pass
        return self.choices


async def render(choices: Sequence[Choice], entry: Callable[[Choice], object]) -> list[Raw]:
    """Each finished choice as JSON. Logprobs can take seconds, which other streams must not."""

    def encode() -> list[Raw]:
        return [Raw(json.encode(entry(choice))) for choice in choices]

    slow = any(choice.job.rules.logprobs for choice in choices)
    return await asyncio.to_thread(encode) if slow else encode()
