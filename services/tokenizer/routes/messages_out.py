"""POST /v1/messages: its replies."""

from collections.abc import AsyncIterator, Iterator

from msgspec import Raw

from outrider.markup.parsing import joined
from outrider.protocol.markup import Call, Content, Part, Reasoning
from outrider.protocol.outputs import Aborted, ReachedLength, StoppedByString
from outrider.tokenizer.bodies import Json
from outrider.tokenizer.generation import Choice


class MessageWriter:
    def __init__(self, model: str, choice: Choice) -> None:
        self._model = model
        self._choice = choice
        self._begun: list[Part] = []  # The first part of each block that has been streamed.

    def message(self) -> Json:
        parts = joined(self._choice.whole().parts)
        content = [self._block(part, index) for index, part in enumerate(parts)]
        return self._head() | {"content": content} | self._ending()

    async def events(self) -> AsyncIterator[Json]:
        async for choice in self._choice.generation.changes():
            piece = choice.take_new()
            if piece.first:
                empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
                yield {"type": "message_start", "message": self._head() | empty}
            for part in joined(piece.parts):
                for event in self._add(part):
                    yield event
        for event in self._close():
            yield event
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._head()["usage"]}
        yield {"type": "message_stop"}

    def _add(self, part: Part) -> Iterator[Json]:
        begun = self._begun
        if isinstance(part, Call) or not begun or type(begun[-1]) is not type(part):
            yield from self._close()
            empty = Call(part.name, "{}") if isinstance(part, Call) else type(part)("")
            block = self._block(empty, len(begun))
            yield {"type": "content_block_start", "index": len(begun), "content_block": block}
            begun.append(part)
        match part:
            case Content(text):
                delta = {"type": "text_delta", "text": text}
            case Reasoning(text):
                delta = {"type": "thinking_delta", "thinking": text}
            case Call(arguments=arguments):
                delta = {"type": "input_json_delta", "partial_json": arguments}
        yield {"type": "content_block_delta", "index": len(begun) - 1, "delta": delta}

    def _close(self) -> Iterator[Json]:
        if self._begun:
            yield {"type": "content_block_stop", "index": len(self._begun) - 1}

    def _block(self, part: Part, index: int) -> Json:
        match part:
            case Content(text):
                return {"type": "text", "text": text}
            case Reasoning(text):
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
            case ReachedLength() | Aborted():  # The dialect has no other word for "cut short".
                return {"stop_reason": "max_tokens", "stop_sequence": None}
            case StoppedByString(text):
                return {"stop_reason": "stop_sequence", "stop_sequence": text}
            case _:
                reason = "tool_use" if self._choice.calls else "end_turn"
                return {"stop_reason": reason, "stop_sequence": None}
