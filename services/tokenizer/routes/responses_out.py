"""POST /v1/responses: its replies."""

import itertools
import time
from collections.abc import AsyncIterator, Iterator

from outrider.markup.parsing import joined
from outrider.protocol.markup import Call, Content, Part, Reasoning
from outrider.protocol.outputs import Aborted, ReachedLength
from outrider.tokenizer.bodies import Json
from outrider.tokenizer.generation import Choice
from outrider.tokenizer.routes.responses_tools import Tools

_STREAMED = {Content: "output_text", Reasoning: "reasoning_text"}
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
        self._open: list[Part] = []  # Its parts so far.

    def whole(self) -> Json:
        choice, parts = self._choice, joined(self._choice.whole().parts)
        prompt, usage = len(choice.job.prompt.tokens), choice.usage
        status = "incomplete" if isinstance(choice.state, ReachedLength | Aborted) else "completed"
        statuses = ["completed"] * (len(parts) - 1) + [status]
        cut = isinstance(choice.state, ReachedLength)
        return self._head | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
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
        numbers = itertools.count()
        async for name, fields in self._events():
            yield {"type": f"response.{name}", "sequence_number": next(numbers), **fields}

    async def _events(self) -> AsyncIterator[tuple[str, Json]]:
        async for choice in self._choice.generation.changes():
            piece = choice.take_new()
            for name in ("created", "in_progress") if piece.first else ():
                yield name, {"response": self._head | {"status": "in_progress", "output": []}}
            for part in joined(piece.parts):
                for event in self._add(part):
                    yield event
        whole = self.whole()
        for event in self._close(whole["status"]):
            yield event
        yield whole["status"], {"response": whole}

    def _add(self, part: Part) -> Iterator[tuple[str, Json]]:
        if isinstance(part, Call) or not self._open or type(self._open[0]) is not type(part):
            yield from self._close("completed")
            empty = Call(part.name, "") if isinstance(part, Call) else type(part)("")
            item = self._item(empty, self._index, "in_progress")
            contents = item.get("content", [])
            bare = item | {"content": []} if contents else item
            yield "output_item.added", {"output_index": self._index, "item": bare}
            for content in contents:
                yield "content_part.added", self._place(part) | {"part": content}
        self._open.append(part)
        name, delta, _ = self._streamed(part)
        yield f"{name}.delta", self._place(part) | {"delta": delta, "logprobs": []}

    def _close(self, status: str) -> Iterator[tuple[str, Json]]:
        for part in joined(self._open):
            item, place = self._item(part, self._index, status), self._place(part)
            name, _, said = self._streamed(part)
            yield f"{name}.done", place | said
            for content in item.get("content", []):
                yield "content_part.done", place | {"part": content}
            yield "output_item.done", {"output_index": self._index, "item": item}
            self._open, self._index = [], self._index + 1

    def _streamed(self, part: Part) -> tuple[str, str, Json]:
        """Its events' name, its text, and the fields of its last event."""
        if not isinstance(part, Call):
            return _STREAMED[type(part)], part.text, {"text": part.text, "logprobs": []}
        item = self._tools.item(part)
        key = _CALLS_TEXTS[item["type"]]
        return f"{item['type']}_{key}", item[key], {"name": item["name"], key: item[key]}

    def _place(self, part: Part) -> Json:
        item_id = self._item(part, self._index, "")["id"]
        return {"item_id": item_id, "output_index": self._index, "content_index": 0}

    def _item(self, part: Part, index: int, status: str) -> Json:
        name = self._choice.call_id(index)
        match part:
            case Content(text):
                said = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
                item = {"type": "message", "role": "assistant", "content": [said]}
                return item | {"id": f"msg_{name}", "status": status}
            case Reasoning(text):
                said = {"type": "reasoning_text", "text": text}
                item = {"type": "reasoning", "summary": [], "content": [said]}
                return item | {"id": f"rs_{name}", "status": status}
            case Call():
                item = self._tools.item(part)
                return item | {"id": f"fc_{name}", "call_id": f"call_{name}", "status": status}
