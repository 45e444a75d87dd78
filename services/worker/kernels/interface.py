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

from outrider.protocol.models import Routing
from outrider.worker.formats import Format, Rows

T = TypeVar("T")

FILL_ROWS = 64  # A matrix is filled from rows that are multiples of this.


@dataclass(frozen=True, slots=True)
class Matrix:
    """A linear layer's parameters, in the back end's own layout.

    Each of `weight`, `scales` and `gains` starts with the groups: one, or the heads or experts.
    """

    format: Format
    weight: Tensor
    scales: Tensor
    gains: Tensor
    bias: Tensor | None  # None: the layer has none.
    outputs: int
    inputs: int


class CacheShape(NamedTuple):
    heads: int
    key_dim: int
    value_dim: int
    group: int = 0
    window: int | None = None  # The keys that a query sees, with its own. None: all before it.


@dataclass(frozen=True, slots=True)
class KvCache:
    """One layer's keys and values, divided by their scales, in the back end's own layout.

    In FP8, what is too large saturates.
    """

    keys: Tensor
    values: Tensor
    shape: CacheShape
    key_scale: float = 1.0
    value_scale: float = 1.0
    first: int = 0  # No query sees the positions before this.


@dataclass(frozen=True, slots=True)
class RowCache:
    """One vector for each position, which all heads share. It lies in cache group 0."""

    rows: Tensor  # [cache slots, dim], divided by `scale`.
    scale: float = 1.0
    first: int = 0  # No query sees the positions before this, and selections count from it.


@dataclass(frozen=True, slots=True)
class RowState:
    """Every running request, indexed by slot. Slot 0 serves padding rows and maps to page 0."""

    tokens: Tensor  # [slots, context + 1]: the prompt, the output, and then any drafts.
    computed: Tensor  # Positions whose KV has been written.
    cached: Tensor  # Leading positions in shared pages: their writes go to page 0 instead.
    drafts: Tensor  # How many follow the token at `computed`.
    page_table: Tensor  # [cache groups, slots, pages of a full context]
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


class Peers(NamedTuple):
    """A forward pass, as every rank of a replica knows it."""

    tokens: tuple[int, ...]  # Of each attention group, with padding.
    recorded: bool  # So no size may depend on a value.

    @staticmethod
    def none(tokens: int) -> "Peers":
        return Peers((tokens,), recorded=False)


@dataclass(frozen=True, slots=True)
class Batch:
    """The tokens of one forward pass. Those from `offsets[-1]` on are padding, and all zero."""

    state: RowState
    widest: int  # No row has more tokens than this, which is at least 1.
    slots: Tensor  # [rows]
    offsets: Tensor  # [rows + 1]: row r has the tokens from offsets[r] to offsets[r + 1].
    token_ids: Tensor  # [tokens], as are the next two.
    positions: Tensor
    token_slots: Tensor
    cache_slots: Tensor  # [cache groups, tokens]: page * page_size + the offset in that page.
    peers: Peers


class Rotary(NamedTuple):
    table: Tensor  # float32 [positions, dim]: cosines, then sines.
    interleaved: bool = False  # Pairs are (2i, 2i + 1), and not (i, i + dim / 2).


class KeyNorm(NamedTuple):
    """Of as many leading values as it has weights: an RMS norm, or with a bias a layer norm."""

    weight: Tensor
    bias: Tensor | None
    eps: float


class Routes(NamedTuple):
    """[tokens, experts chosen], the best first."""

    ids: Tensor
    weights: Tensor  # float32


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


class Biases(NamedTuple):
    """Row r has those from `offsets[r]` to `offsets[r + 1]`, each for a different token."""

    offsets: Tensor
    token_ids: Tensor
    values: Tensor  # float32


class Accepted(NamedTuple):
    """[rows]"""

    positions: Tensor  # Of the first new token.
    counts: Tensor  # The drafts that were right, and one token more.
    drafted: Tensor


@dataclass(frozen=True, slots=True)
class Recording(Generic[T]):
    """`replay` runs the step on what its inputs hold now. Any replay may overwrite `outputs`."""

    replay: Callable[[], None]
    outputs: T


class NotRecordable(Exception):
    """The step does something that a replay would leave out."""


class Storage(Protocol):
    device: torch.device

    def allocate_matrix(
        self, format: Format, groups: int, outputs: int, inputs: int, bias: bool
    ) -> Matrix: ...

    def fill(self, matrix: Matrix, group: int, first_row: int, rows: Rows) -> None:
        """From rows of the matrix's format. Threads may fill different rows at once."""

    def allocate_cache(self, slots: int, shape: CacheShape, dtype: torch.dtype) -> KvCache: ...

    def allocate_rows(self, slots: int, dim: int, dtype: torch.dtype) -> RowCache: ...

    def by_slot(self, cache: KvCache | RowCache) -> list[Tensor]:
        """Views of its keys and its values, or of its rows as one head: [runs, n, heads, ...].

        Slot s is at [s // n, s % n], and the trailing dimensions have a head's values in order.
        """

    def trim(self, cache_slots: Sequence[Sequence[range]]) -> None:
        """May free idle buffers, and the memory behind these slots of each cache group."""


def pack(storage: Storage, *groups: Rows, bias: Tensor | None = None) -> Matrix:
    """A matrix whose rows are all at hand."""
    format, (outputs, width) = groups[0].format, groups[0].values.shape
    inputs = width * (2 if format.name == "nvfp4" else 1)
    matrix = storage.allocate_matrix(format, len(groups), outputs, inputs, bias is not None)
    for group, rows in enumerate(groups):
        storage.fill(matrix, group, 0, rows)
    if bias is not None and matrix.bias is not None:
        matrix.bias[:outputs] = bias
    return matrix


class Queue(Protocol):
    """For work between the kernels, such as collectives, that a recording must repeat."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...

    def call(self, operation: Callable[..., object], *tensors: Tensor) -> None:
        """Queues `operation(*tensors)`, which writes its results in place and waits for nothing.

        Any tensor that belongs to the step must reach it as an argument.
        """


class Kernels(Storage, Queue, Protocol):
    activation_dtype: torch.dtype
    variant: str  # The instruction set or device that the kernels run on.

    def record(self, step: Callable[[], T]) -> Recording[T]:
        """Captures the kernels that `step` calls. It may run them, so give it padding rows."""

    def advance(
        self, state: RowState, slots: Tensor, offsets: Tensor, tokens: int, widest: int
    ) -> Batch:
        """Takes each row's next positions, and adds them to its `computed`."""

    def peek(
        self, state: RowState, slots: Tensor, offsets: Tensor, tokens: int, widest: int, lead: int
    ) -> Batch:
        """Takes each row's positions from `computed + lead` on, and changes nothing."""

    def embed(self, table: Matrix, token_ids: Tensor) -> Tensor: ...

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def linear_by_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        """x is [tokens, heads, inputs], and the matrix has a group for each head."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    def add_rms_norm(
        self, update: Tensor, residual: Tensor, weight: Tensor, eps: float, multiplier: float = 1.0
    ) -> Tensor:
        """Adds `multiplier * update` to `residual` in place, and returns the sum's norm."""

    def silu_mul(self, x: Tensor) -> Tensor:
        """silu(first half of the columns) * the second half."""

    def route(self, x: Tensor, router: Matrix, bias: Tensor | None, routing: Routing) -> Routes:
        """In float32. Of equal experts or groups the lowest is chosen, and NaN scores the least."""

    def experts(self, x: Tensor, ids: Tensor, gate_up: Matrix, down: Matrix) -> Tensor:
        """[tokens, experts chosen, hidden]: each token through the gated MLP of each of its ids."""

    def some_experts(
        self, x: Tensor, ids: Tensor, gate_up: Matrix, down: Matrix, one_in: int
    ) -> Tensor:
        """The same, where about one route in so many is for these experts.

        The others have the id that follows the last, and give zeros.
        """

    def combine(self, outputs: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
        """The experts' weighted outputs, summed in routing order, plus the shared expert's."""

    def rotate_and_store(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        norms: HeadNorms | None,
        rotary: Rotary,
        value_gain: float,
        cache: KvCache,
        batch: Batch,
    ) -> Tensor:
        """Applies any norms, then RoPE, to q and k, caches k and v times its gain, and returns q.

        Each is [tokens, heads, dim]. RoPE turns as many leading values as its table is wide.
        """

    def attend(
        self, q: Tensor, cache: KvCache, batch: Batch, scale: float, sinks: Tensor | None
    ) -> Tensor:
        """Causal attention over each row's pages. Padding tokens get zeros.

        `sinks` is float32 [heads]: the logit of one more key, whose value is zero.
        """

    def rotate_and_store_row(
        self,
        q: Tensor,
        key: Tensor,
        norm: KeyNorm,
        rotary: Rotary,
        rope_start: int,
        cache: RowCache,
        batch: Batch,
    ) -> Tensor:
        """Normalises `key` [tokens, dim], rotates it from `rope_start` on, and caches it.

        Returns q [tokens, heads, any dim] with its leading values rotated.
        """

    def select_keys(
        self, q: Tensor, weights: Tensor, cache: RowCache, batch: Batch, top_k: int
    ) -> Tensor:
        """[tokens, top_k]: the best positions up to each token's own, ascending, then zeros.

        A position scores the sum over heads of weight * relu(q . key). Of equal ones the earliest
        is chosen, and NaN scores the least.
        """

    def attend_latent(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        cache: RowCache,
        batch: Batch,
        scale: float,
        selected: Tensor | None,
    ) -> Tensor:
        """As `attend`, where a key is a cached row and a value is its latent part.

        Only the `selected` positions are read, if there are any.
        """

    def gather(self, x: Tensor, indices: Tensor) -> Tensor:
        """x[indices], for x of [tokens, width]."""

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """A copy of these [tokens, any width] tensors, side by side."""

    def spread(self, x: Tensor, columns: Tensor) -> Tensor:
        """x[:, columns], with -inf for any column that is past x's last."""

    def remember(self, recent: Tensor, x: Tensor, batch: Batch) -> None:
        """Keeps each row's last n of x in `recent` [slots, n, width], at positions modulo n."""

    def recall(self, recent: Tensor, x: Tensor | None, batch: Batch, lag: int) -> Tensor:
        """For each token, the state `lag` positions before it: from x if there, else recent."""

    def steer(self, logits: Tensor, rows: Tensor, masks: Tensor, biases: Biases) -> Tensor:
        """logits[rows] in float32, with their biases, and -inf for each token whose bit is clear.

        `masks` is int32 [len(rows), words], with token t at bit t % 32 of word t // 32.
        """

    def sample(self, logits: Tensor, state: RowState, slots: Tensor, leads: Tensor) -> Tensor:
        """The token for position `computed + lead` of each slot, given all the tokens before it."""

    def score(self, logits: Tensor, token_ids: Tensor, state: RowState, slots: Tensor) -> Logprobs:
        """Equal logits rank by token id."""

    def score_tokens(self, logits: Tensor, rows: Tensor, token_ids: Tensor) -> Tensor:
        """What `score` gives each of `token_ids` [len(rows), a power of two] in logits[rows]."""

    def accept(
        self, state: RowState, slots: Tensor, offsets: Tensor, token_ids: Tensor
    ) -> Accepted:
        """Row r has sampled `token_ids[offsets[r] : offsets[r + 1]]`, the last for `computed`.

        It keeps them up to the first that is not its draft, and `computed` goes back to that one.
        """

    def propose(self, state: RowState, slots: Tensor, token_ids: Tensor, lead: int) -> None:
        """Makes each token its slot's last draft, at position `computed + lead`."""

    def propose_repeats(
        self, state: RowState, slots: Tensor, count: int, shortest: int, longest: int, kept: int = 0
    ) -> None:
        """Drafts what followed the longest, and then the latest, earlier match of a row's ending.

        The ending includes the row's first `kept` drafts, and these follow them. A match that is
        near the end goes on into its own drafts. A row with none is left as it was.
        """
