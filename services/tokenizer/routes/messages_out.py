"""POST /v1/messages: its replies."""

from collections.abc import AsyncIterator, Iterator

from msgspec import Raw

from outrider.protocol.markup import Call, Content
from outrider.protocol.outputs import Aborted, ReachedLength, StoppedByString
from outrider.tokenizer.bodies import Json
from outrider.tokenizer.columns import Passage
from outrider.tokenizer.errors import ApiError
from outrider.tokenizer.generation import Choice
from outrider.tokenizer.routes.openai import ABORTED

CANCELLED = 499  # No client library sends such a request again.


class MessageWriter:
    def __init__(self, model: str, choice: Choice) -> None:
        self._model = model
        self._choice = choice
        self._begun: list[type] = []  # The kind of each block that has been streamed.

    def message(self) -> Json:
        self._check_not_aborted()
        parts = self._choice.whole().parts
        content = [self._block(part, index) for index, part in enumerate(parts)]
        return self._head() | {"content": content} | self._ending()

    async def events(self) -> AsyncIterator[Json]:
        async for choice in self._choice.generation.changes():
            piece = choice.take_new()
            if piece.first and not piece.stop:
                self._check_not_aborted()
            if piece.first:
                empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
                yield {"type": "message_start", "message": self._head() | empty}
            for part in piece.parts:
                for event in self._add(part):
                    yield event
        self._check_not_aborted()
        for event in self._close():
            yield event
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._head()["usage"]}
        yield {"type": "message_stop"}

    def _check_not_aborted(self) -> None:
        """The dialect has no stop reason for it."""
        if isinstance(self._choice.state, Aborted):
            raise ApiError(CANCELLED, ABORTED)

    def _add(self, part: Passage | Call) -> Iterator[Json]:
        begun, kind = self._begun, Call if isinstance(part, Call) else part.kind
        if kind is Call or not begun or begun[-1] is not kind:
            yield from self._close()
            empty = Call(part.name, "{}") if isinstance(part, Call) else Passage(part.kind, "")
            block = self._block(empty, len(begun))
            yield {"type": "content_block_start", "index": len(begun), "content_block": block}
            begun.append(kind)
        delta: Json
        match part:
            case Passage(text=text) if kind is Content:
                delta = {"type": "text_delta", "text": text}
            case Passage(text=text):
                delta = {"type": "thinking_delta", "thinking": text}
            case Call(arguments=arguments):
                delta = {"type": "input_json_delta", "partial_json": arguments}
        yield {"type": "content_block_delta", "index": len(begun) - 1, "delta": delta}

    def _close(self) -> Iterator[Json]:
        if self._begun:
            yield {"type": "content_block_stop", "index": len(self._begun) - 1}

    def _block(self, part: Passage | Call, index: int) -> Json:
        match part:
            case Passage(kind, text) if kind is Content:
                return {"type": "text", "text": text}
            case Passage(text=text):
                return {"type": "thinking", "thinking": text, "signature": ""}
            case Call(name, arguments):
                call_id = f"toolu_{self._choice.call_id(index)}"
                return {"type": "tool_use", "id": call_id, "name": name, "input": Raw(arguments)}

    def _head(self) -> Json:
        job, usage = self._choice.job, self._choice.usage
        return {
            "id": job.rid,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "usage": {
                "input_tokens": len(job.prompt.tokens) - usage.cached_tokens,
                "cache_read_input_tokens": usage.cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": usage.completion_tokens,
            },
        }

    def _ending(self) -> Json:
        match self._choice.state:
            case ReachedLength():
                return {"stop_reason": "max_tokens", "stop_sequence": None}
            case StoppedByString(text):
                return {"stop_reason": "stop_sequence", "stop_sequence": text}
            case _:
                reason = "tool_use" if self._choice.calls else "end_turn"
                return {"stop_reason": reason, "stop_sequence": None}
