"""How a request shares the server with others. Every dialect has these fields."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct, json

from outrider.tokenizer.bodies import Json, typed
from outrider.tokenizer.errors import invalid
from outrider.tokenizer.origins import cache_salt_for

GROUP_HEADER, USER_HEADER = "X-Data-Parallel-Rank", "X-User-Id"
MAX_NAME = 512

Name = Annotated[str, Meta(max_length=MAX_NAME)]


class SharingFields(Struct, kw_only=True):
    user: Name = ""
    safety_identifier: Name = ""  # OpenAI's newer name for it.
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31)] = 0
    timeout: Annotated[float, Meta(gt=0, le=1e7)] | None = None
    cache_salt: Annotated[str, Meta(max_length=256)] = ""
    extra_key: Annotated[str, Meta(max_length=256)] = ""  # SGLang's. It isolates likewise.
    routed_dp_rank: int | None = None
    data_parallel_rank: int | None = None  # Its older name.


@dataclass(frozen=True, slots=True)
class Share:
    user: str
    priority: int  # The highest goes first.
    timeout_s: float  # Infinite for none.
    cache_salt: str
    dp_groups: tuple[int, ...]


class Shares:
    def __init__(self, dp_groups: int, lowest_first: bool) -> None:
        self.dp_groups = tuple(range(dp_groups))
        self._sign = -1 if lowest_first else 1

    def read(self, request: web.Request, body: Json) -> Share:
        """A gateway sets the headers, so they override the body."""
        fields = typed(body, SharingFields)
        named = request.headers.get(USER_HEADER, "").strip()[:MAX_NAME]
        user = named.encode(errors="replace").decode() or fields.user or fields.safety_identifier
        return Share(
            user=f"named {user}" if user else f"at {request.remote}",
            priority=self._sign * fields.priority,
            timeout_s=fields.timeout or float("inf"),
            cache_salt=cache_salt_for(request, _cache_salt(fields)),
            dp_groups=self._allowed(fields, request.headers),
        )

    def _allowed(self, fields: SharingFields, headers: Mapping[str, str]) -> tuple[int, ...]:
        given = (
            (GROUP_HEADER, headers.get(GROUP_HEADER, "").strip() or None),
            ("routed_dp_rank", fields.routed_dp_rank),
            ("data_parallel_rank", fields.data_parallel_rank),
        )
        for name, value in given:
            if value is not None:
                if str(value) not in map(str, self.dp_groups):
                    raise invalid(name, f"expected a DP group from 0 to {self.dp_groups[-1]}")
                return (int(value),)
        return self.dp_groups


def _cache_salt(fields: SharingFields) -> str:
    """Two requests get the same one only if both fields are equal."""
    parts = fields.cache_salt, fields.extra_key
    return json.encode(parts).decode() if any(parts) else ""
