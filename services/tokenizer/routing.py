"""Pinning a request to a DP group."""

from collections.abc import Mapping
from typing import Protocol

from outrider.tokenizer.errors import invalid

HEADER = "X-Data-Parallel-Rank"


class RoutingFields(Protocol):
    routed_dp_rank: int | None
    data_parallel_rank: int | None  # Its older name.


class AnyGroup:
    routed_dp_rank: int | None = None
    data_parallel_rank: int | None = None


def allowed_groups(
    fields: RoutingFields, headers: Mapping[str, str], count: int
) -> tuple[int, ...]:
    """A router sets the header, so it overrides the body."""
    given = (
        (HEADER, headers.get(HEADER, "").strip() or None),
        ("routed_dp_rank", fields.routed_dp_rank),
        ("data_parallel_rank", fields.data_parallel_rank),
    )
    for name, value in given:
        if value is not None:
            if str(value) not in map(str, range(count)):
                raise invalid(name, f"expected a DP group from 0 to {count - 1}")
            return (int(value),)
    return tuple(range(count))
