"""What layers may ask of a back end.

Kernels take and return tensors on the back end's device. Output shapes follow from input shapes
alone, and a fast back end never reads a value on the host, so that a whole step can be recorded.
Inputs may be column slices of a wider tensor. Indices are int32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Matrix:
    """A linear layer's parameters, in the back end's own layout."""

    weight: Tensor
    bias: Tensor | None  # None: the layer has none.
    outputs: int
    inputs: int


@dataclass(frozen=True, slots=True)
class KvCache:
    """One layer's keys and values, in the back end's own layout."""

    keys: Tensor
    values: Tensor
    heads: int
    dim: int


@dataclass(frozen=True, slots=True)
class RowState:
    """Every running request, indexed by slot. Slot 0 serves padding rows and maps to page 0."""

    tokens: Tensor  # [slots, context + 1]: the prompt, then the output.
    computed: Tensor  # Positions whose KV has been written.
    page_table: Tensor  # [slots, pages of a full context]
    page_size: int
    prompt_length: Tensor
    seed: Tensor
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    presence_penalty: Tensor
    frequency_penalty: Tensor
    top_logprobs: Tensor


@dataclass(frozen=True, slots=True)
class Batch:
    """The tokens of one forward pass. Those from `offsets[-1]` on are padding, and all zero."""

    state: RowState
    widest: int  # No row has more tokens than this, which is at least 1.
    slots: Tensor  # [rows]
    offsets: Tensor  # [rows + 1]: row r has the tokens from offsets[r] to offsets[r + 1].
    token_ids: Tensor  # [tokens], as are the next two.
    positions: Tensor
    cache_slots: Tensor  # page * page_size + the offset in that page.


class HeadNorms(NamedTuple):
    """The weights of an RMS norm on each query head, and on each key head."""

    q: Tensor
    k: Tensor
    eps: float


class Logprobs(NamedTuple):
    """Of the model's own distribution, before penalties, temperature and filters."""

    chosen: Tensor  # [rows]; not finite if the row's logits are not.
    top_ids: Tensor  # [rows, MAX_TOP_LOGPROBS], valid up to each slot's `top_logprobs`.
    top_values: Tensor


@dataclass(frozen=True, slots=True)
class Recording(Generic[T]):
    """`replay` runs the step on what its inputs hold now. Any replay may overwrite `outputs`."""

    replay: Callable[[], None]
    outputs: T


class NotRecordable(Exception):
    """The step does something that a replay would leave out."""


class Kernels(Protocol):
    device: torch.device
    activation_dtype: torch.dtype
    variant: str  # The instruction set or device that the kernels run on.

    def pack(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        """`weight` is [outputs, inputs], in the type that it is to keep."""

    def allocate_cache(self, slots: int, heads: int, dim: int, dtype: torch.dtype) -> KvCache: ...

    def trim(self, cache_slots: Sequence[range]) -> None:
        """May free idle buffers, and the memory behind these slots of every cache."""

    def record(self, step: Callable[[], T]) -> Recording[T]:
        """Captures the kernels that `step` calls. It may run them, so give it padding rows."""

    def advance(
        self, state: RowState, slots: Tensor, offsets: Tensor, tokens: int, widest: int
    ) -> Batch:
        """Takes each row's next positions, and adds them to its `computed`."""

    def embed(self, table: Matrix, token_ids: Tensor) -> Tensor: ...

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    def add_rms_norm(self, update: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `update` to `residual` in place, and returns the sum's norm."""

    def silu_mul(self, x: Tensor) -> Tensor:
        """silu(first half of the columns) * the second half."""

    def rotate_and_store(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        norms: HeadNorms | None,
        rotations: Tensor,
        cache: KvCache,
        batch: Batch,
    ) -> Tensor:
        """Applies any norms, then RoPE, to q and k, caches k and v, and returns q.

        Each is [tokens, heads, dim]. `rotations` is float32 [positions, dim]: cosines, then
        sines, for the pairs (i, i + dim / 2).
        """

    def attend(self, q: Tensor, cache: KvCache, batch: Batch, scale: float) -> Tensor:
        """Causal attention over each row's pages. Padding tokens get zeros."""

    def gather(self, x: Tensor, indices: Tensor) -> Tensor:
        """x[indices], for x of [tokens, width]."""

    def sample(self, logits: Tensor, state: RowState, slots: Tensor) -> Tensor:
        """The token for position `computed` of each slot."""

    def score(self, logits: Tensor, token_ids: Tensor, state: RowState, slots: Tensor) -> Logprobs:
        """Equal logits rank by token id."""

    def append(self, state: RowState, slots: Tensor, token_ids: Tensor) -> Tensor:
        """Writes each slot's token at position `computed`, and returns those positions."""
