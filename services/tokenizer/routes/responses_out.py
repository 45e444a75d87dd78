"""POST /v1/responses: its replies."""

import itertools
import time
from collections.abc import AsyncIterator, Iterator

from outrider.protocol.markup import Call, Content, Reasoning
from outrider.protocol.outputs import Aborted, ReachedLength
from outrider.tokenizer.bodies import Json
from outrider.tokenizer.columns import Passage
from outrider.tokenizer.errors import ApiError
from outrider.tokenizer.generation import Choice
from outrider.tokenizer.lazy_json import Text
from outrider.tokenizer.routes.responses_tools import Tools

_STREAMED = {Content: "output_text", Reasoning: "reasoning_text"}
_CUT_SHORT: dict[type, str] = {ReachedLength: "max_output_tokens", Aborted: "abort"}
_CALLS_TEXTS = {"function_call": "arguments", "custom_tool_call": "input"}


class ResponseWriter:
    def __init__(self, echoed: Json, tools: Tools, choice: Choice) -> None:
        """`echoed` has the request's fields that a response repeats."""
        sampling = choice.job.sampling
        self._head = echoed | {
            "id": choice.job.rid,
            "object": "response",
            "created_at": int(time.time()),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "store": False,
            "error": None,
            "incomplete_details": None,
        }
        self._tools = tools
        self._choice = choice
        self._index = 0  # Of the item that is being streamed.
        self._open: Passage | Call | None = None  # Its first part.

    def whole(self) -> Json:
        choice, parts = self._choice, self._choice.whole().parts
        prompt, usage = len(choice.job.prompt.tokens), choice.usage
        cut = _CUT_SHORT.get(type(choice.state))
        status = "incomplete" if cut else "completed"
        statuses = ["completed"] * (len(parts) - 1) + [status]
        return self._head | {
            "status": status,
            "incomplete_details": {"reason": cut} if cut else None,
            "output": [
                self._item(part, index, statuses[index]) for index, part in enumerate(parts)
            ],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": prompt + usage.completion_tokens,
            },
        }

    async def events(self) -> AsyncIterator[Json]:
        numbers, begun = itertools.count(), False

        def event(name: str, fields: Json) -> Json:
            return {"type": f"response.{name}", "sequence_number": next(numbers), **fields}

        try:
            async for name, fields in self._events():
                begun = True
                yield event(name, fields)
        except ApiError as error:
            if begun:  # Some clients heed only this event, and others only the error after it.
                problem = {"code": "server_error", "message": str(error)}
                failed = self._head | {"status": "failed", "error": problem, "output": []}
                yield event("failed", {"response": failed})
            raise

    async def _events(self) -> AsyncIterator[tuple[str, Json]]:
        async for choice in self._choice.generation.changes():
            piece = choice.take_new()
            for name in ("created", "in_progress") if piece.first else ():
                yield name, {"response": self._head | {"status": "in_progress", "output": []}}
            for part in piece.parts:
                for event in self._add(part):
                    yield event
        whole = self.whole()
        for event in self._close(whole["status"]):
            yield event
        yield whole["status"], {"response": whole}

    def _add(self, part: Passage | Call) -> Iterator[tuple[str, Json]]:
        before = self._open
        if (
            isinstance(part, Call)
            or not isinstance(before, Passage)
            or before.kind is not part.kind
        ):
            yield from self._close("completed")
            empty = Call(part.name, "") if isinstance(part, Call) else Passage(part.kind, "")
            item = self._item(empty, self._index, "in_progress")
            contents = item.get("content", [])
            bare = item | {"content": []} if contents else item
            yield "output_item.added", {"output_index": self._index, "item": bare}
            for content in contents:
                yield "content_part.added", self._place(part) | {"part": content}
            self._open = part
        name, delta, _ = self._streamed(part)
        yield f"{name}.delta", self._place(part) | {"delta": delta, "logprobs": []}

    def _close(self, status: str) -> Iterator[tuple[str, Json]]:
        if part := self._open:
            if isinstance(part, Passage):  # The rest of its text has come since.
                part = self._choice.part(self._index)
            item, place = self._item(part, self._index, status), self._place(part)
            name, _, said = self._streamed(part)
            yield f"{name}.done", place | said
            for content in item.get("content", []):
                yield "content_part.done", place | {"part": content}
            yield "output_item.done", {"output_index": self._index, "item": item}
            self._open, self._index = None, self._index + 1

    def _streamed(self, part: Passage | Call) -> tuple[str, Text, Json]:
        """Its events' name, its text, and the fields of its last event."""
        if not isinstance(part, Call):
            return _STREAMED[part.kind], part.text, {"text": part.text, "logprobs": []}
        item = self._tools.item(part)
        key = _CALLS_TEXTS[item["type"]]
        return f"{item['type']}_{key}", item[key], {"name": item["name"], key: item[key]}

    def _place(self, part: Passage | Call) -> Json:
        item_id = self._item(part, self._index, "")["id"]
        return {"item_id": item_id, "output_index": self._index, "content_index": 0}

    def _item(self, part: Passage | Call, index: int, status: str) -> Json:
        name = self._choice.call_id(index)
        said: Json
        match part:
            case Passage(kind, text) if kind is Content:
                said = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
                item = {"type": "message", "role": "assistant", "content": [said]}
                return item | {"id": f"msg_{name}", "status": status}
            case Passage(text=text):
                said = {"type": "reasoning_text", "text": text}
                item = {"type": "reasoning", "summary": [], "content": [said]}
                return item | {"id": f"rs_{name}", "status": status}
            case Call():
                item = self._tools.item(part)
                return item | {"id": f"fc_{name}", "call_id": f"call_{name}", "status": status}
