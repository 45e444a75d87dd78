"""What layers may ask of a group of ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from outrider.protocol.topology import Topology

Counts = Sequence[int]  # Rows for each rank of the group.


class Group(Protocol):
    """Its ranks make the same calls in the same order. Tensors are contiguous, and cut by rows.

    Calls are queued with the kernels, so they can be recorded. Exact mode sums in rank order.
    """

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of every rank's x, which it may overwrite."""

    def all_gather(self, x: Tensor, counts: Counts) -> Tensor: ...

    def reduce_scatter(self, x: Tensor, counts: Counts) -> Tensor:
        """This rank's rows of the sum."""

    def all_to_all(self, x: Tensor, sent: Counts, received: Counts) -> Tensor: ...


class Alone:
    rank, size = 0, 1

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor, counts: Counts) -> Tensor:
        return x

    def reduce_scatter(self, x: Tensor, counts: Counts) -> Tensor:
        return x

    def all_to_all(self, x: Tensor, sent: Counts, received: Counts) -> Tensor:
        return x


@dataclass(frozen=True, slots=True)
class Unjoined:
    """For the meta device, where only shapes matter."""

    rank: int
    size: int

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._rows(x, len(x))

    def all_gather(self, x: Tensor, counts: Counts) -> Tensor:
        return self._rows(x, sum(counts))

    def reduce_scatter(self, x: Tensor, counts: Counts) -> Tensor:
        return self._rows(x, counts[self.rank])

    def all_to_all(self, x: Tensor, sent: Counts, received: Counts) -> Tensor:
        return self._rows(x, sum(received))

    def _rows(self, x: Tensor, count: int) -> Tensor:
        assert x.is_meta, "these ranks have not been joined"
        return x.new_empty(count, *x.shape[1:])


@dataclass(frozen=True, slots=True)
class Ranks:
    """One rank's place among the others."""

    rank: int
    attention: Group
    replica: Group
    wait_for_all: Callable[[], None] = lambda: None  # In its replica, for however long.

    @staticmethod
    def unjoined(topology: Topology, rank: int) -> "Ranks":
        sizes = topology.group_size, topology.tp_size
        attention, replica = (Unjoined(rank % n, n) if n > 1 else Alone() for n in sizes)
        return Ranks(rank, attention, replica)

    @property
    def dp_group(self) -> int:
        return self.rank // self.attention.size

    @property
    def local_group(self) -> int:
        """The number of its attention group within the replica."""
        return self.replica.rank // self.attention.size


ONE_RANK = Ranks(0, Alone(), Alone())
