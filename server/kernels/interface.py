"""The operations that the GPU's kernels, the CPU's and their torch references all provide.

Shapes: T tokens in a flat batch, H query heads, G key/value heads, D head size, S slots, V vocabulary,
R rows. Inputs are contiguous unless a docstring says otherwise. A cache has the activations' dtype or FP8,
which saturates.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .quantized import Matrix

Ints = NDArray[np.int32]
# clamped_swiglu is for experts: g * sigmoid(ALPHA * g) * (u + 1), with g at most LIMIT and u within it.
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "clamped_swiglu"]
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0


@dataclass(frozen=True)
class Norm:
    """RMSNorm over the last axis, or LayerNorm if `centered`. Computed in float32."""

    weight: Tensor  # the activations' dtype, or float32
    eps: float
    bias: Tensor | None = None
    centered: bool = False


class Heads(NamedTuple):
    query: int  # H
    kv: int  # G
    size: int  # D


@dataclass(frozen=True)
class Scoring:
    """How a layer scores a key against a query: scale, then cap, then bias, then window."""

    scale: float
    softcap: float = 0.0  # cap * tanh(score / cap); 0 is off
    slopes: Tensor | None = None  # [H] float32: adds slope * (key position - query position)
    # [H, 2 * reach + 1] float32: adds entry reach + (key position - query position), clamped to the table.
    distance_bias: Tensor | None = None
    window: int = 0  # a query sees this many keys, its own included; 0 is all
    sinks: Tensor | None = None  # [H] float32: the score of one more key, whose value is zero


@dataclass(frozen=True)
class Spans:
    """A step's attention, on the host. Span i is the next counts[i] tokens of the batch.

    They attend to positions first_keys[i] to end_keys[i] - 1 of the slot table's row rows[i].
    """

    rows: Ints
    counts: Ints
    first_keys: Ints
    end_keys: Ints
    # (first span, spans, keys): neighbouring one-token spans whose first `keys` slots are the same.
    shared: list[tuple[int, int, int]] = field(default_factory=list)


@dataclass(frozen=True)
class Routing:
    """Each token takes the `top_k` of E experts that are likeliest by the softmax of their logits."""

    experts: int  # E
    top_k: int
    renormalize: bool  # the chosen experts' probabilities are scaled to sum to 1
    shared: bool = False  # every token also takes expert E, weighted by the sigmoid of its logit
    scales: Tensor | None = None  # [E] float32: a last factor on each expert's weight


@dataclass(frozen=True)
class SigmoidRouting:
    """An expert's weight is the sigmoid of its logit, and its score is that plus a bias.

    Each token keeps the groups whose two best scores have the largest sums, and takes their `top_k` best.
    """

    bias: Tensor  # [E] float32
    top_k: int
    groups: int  # of neighbouring experts
    top_groups: int
    renormalize: bool
    scale: float  # a last factor on the weights
    shared: bool = False  # every token also takes expert E, with a weight of 1


class Picks(NamedTuple):
    ids: Tensor  # [T, k] int32: a token's experts, all different
    weights: Tensor  # [T, k] float32


@dataclass(frozen=True)
class Experts:
    """E gated feed-forward networks of width I."""

    gate_up: Matrix  # [E, 2 * I, hidden], gate first
    down: Matrix  # [E, hidden, I]
    activation: Activation
    gate_up_bias: Tensor | None = None  # [E, 2 * I]
    down_bias: Tensor | None = None  # [E, hidden]


RANK_STEP = 16  # an adapter's rank is padded with zeros to a multiple of this


@dataclass(frozen=True)
class Lora:
    """One matrix's low-rank terms, for each of A adapters. Adapter a adds x @ down[a].T @ up[a]."""

    down: Tensor  # [A, most ranks, K]
    up: Tensor  # [A, most ranks, N]
    ranks: Tensor  # [A] int32: how many of those are in use; the others hold garbage
    spans: (
        Tensor  # [A, most ranks / RANK_STEP, 2] int32: outside these columns, a step's rows of `up` are zero
    )


@dataclass(frozen=True)
class DeltaRule:
    """A Gated DeltaNet layer of H value heads of size Dv, which share key heads of size Dk.

    A token's input is q, k and v, which are the C channels of a causal convolution, then z [H * Dv], b [H]
    and a [H]. After the convolution and SiLU, q and k are scaled to unit length. Each head's state S [Dk, Dv]
    then decays by exp(-rate * softplus(a + step_bias)), and gains sigmoid(b) * k (v - k S). The head's result
    is norm(q S / sqrt(Dk)) * SiLU(z).
    """

    key_heads: int
    taps: Tensor  # [taps, C], the oldest first
    rates: Tensor  # [H] float32
    step_bias: Tensor  # [H] float32
    norm: Norm  # an RMSNorm over each head, with a weight of the activations' dtype


@dataclass(frozen=True)
class RowState:
    """What the device remembers about each running request."""

    tables: Tensor  # [pools, R, context] int32: the slot of each position
    last_tokens: Tensor  # [R] int32: the token sampled last
    history: Tensor  # [R, V] int32: IN_PROMPT | IS_STOP | times generated * GENERATED
    bias: Tensor  # [R, V] float32
    masks: Tensor  # [R, ceil(V / 32)] int32: a set bit allows its token


TOKENS, POSITIONS, ROPE_POSITIONS, ROWS, SLOTS = range(5)  # the rows of a step's inputs
IN_PROMPT, IS_STOP, GENERATED = 1, 2, 4
L2_EPS = 1e-6  # is added to a squared length
LARGEST_SCORE = 1e37  # penalized logits are clamped to this, so that a difference of two stays finite

# One token to sample. It travels as int32 words; the kernels read the fields by their order.
SAMPLING_PARAMS = np.dtype(
    [
        ("row", np.int32),  # -1 is padding
        ("source", np.int32),  # the batch's token whose logits these are
        ("position", np.int32),  # with the seed, decides the noise
        ("penalized", np.int32),  # whether the row's history and bias are in use; if not, they hold garbage
        ("hide_stops", np.int32),
        ("masked", np.int32),  # whether the row's mask is in use
        ("seed_low", np.uint32),
        ("seed_high", np.uint32),
        ("top_k", np.int32),
        ("temperature", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("repetition_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
    ]
)
SAMPLING_WORDS = SAMPLING_PARAMS.itemsize // 4


class Kernels(Protocol):
    def feed(self, inputs: Tensor, rows: RowState) -> Tensor:
        """Enters a step's slots in the tables and returns its token ids, [T] int32.

        inputs is [SLOTS + pools, T] int32, and ends with the slots in each pool. A token id of -1 stands for
        the row's last sampled token. A slot of -1 is not entered: it is padding, or the table has it already.
        """

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """Returns norm(x), or adds it to `residual` in place and returns that. x is [T, width]."""

    def prepare(self, weight: Tensor) -> Any:
        """A weight [N, K] in the form that `linear` reads fastest, and that nothing else may read."""

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        gated: bool = False,
        residual: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Returns activation(norm(x) @ weight.T + bias), for x [T, K] and weight [N, K].

        If `gated`, the result is activation(first half) * second half, [T, N / 2]. Without an activation, the
        result can be added to `residual` in place, or written to `out`; that tensor is then returned.
        """

    def pack_adapters(self, adapters: Ints, size: int) -> Ints:
        """For each token's adapter, or -1, in a batch padded to `size` tokens."""

    def packed_adapters_limit(self, size: int, adapters: int) -> int:
        """The most words that `pack_adapters` returns for this size."""

    def add_lora(
        self, x: Tensor, y: Tensor, lora: Lora, packed: Tensor, activation: Activation | None, gated: bool
    ) -> Tensor:
        """Adds each token's term for x [T, K] to y [T, N], in place. Then it activates y as `linear` does."""

    def rotate_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        positions: Tensor,
        slots: Tensor,
        rotary: Tensor | None = None,
        head_norms: tuple[Norm, ...] | None = None,
        cache_scales: Tensor | None = None,
    ) -> Tensor:
        """Writes keys and values to their slots, where not -1, and returns the queries, [T, H, D].

        qkv is [T, (H + 2G) * D], with any stride between tokens and H or G perhaps 0. cache is one
        layer's [2, S, G, D]. head_norms are RMSNorms over each query head, each key head and, if there are
        three, each value head, applied first. rotary is [context, 2 * P] float32, cosines
        then sines; it turns the pairs (i, P + i) for i < P, and leaves the rest of the head alone.

        cache_scales is [2] float32, for an FP8 cache: keys are stored divided by the first, and values by the
        second. The queries come back multiplied by the first, which leaves the scores as they were.
        """

    def pack_spans(self, spans: Spans, heads: Heads, size: int, causal: bool) -> Ints:
        """Describes the attention of a batch padded to `size` tokens, for upload. Do not write to it."""

    def packed_spans_limit(self, heads: Heads, size: int) -> int:
        """The most words that `pack_spans` returns for this size."""

    def plan_attention(
        self,
        packed: Tensor,
        table: Tensor,
        positions: Tensor,
        heads: Heads,
        causal: bool,
        bounds: Tensor | None = None,
    ) -> Any:
        """Turns the uploaded `pack_spans` into the plan that all of a step's layers give to `attend`.

        If it is causal, a token sees up to its own position, or up to its entry in bounds [T] int32. Those
        lie between its position and its span's end, and never decrease along a span.
        """

    def attend(self, queries: Tensor, cache: Tensor, plan: Any, scoring: Scoring) -> Tensor:
        """Attention of queries [T, H, D] over one layer's cache [2, S, G, D]. Returns [T, H * D]."""

    def store_latents(
        self,
        latents: Tensor,
        turning: Tensor,
        queries: Tensor,
        cache: Tensor,
        positions: Tensor,
        slots: Tensor,
        rotary: Tensor,
        norm: Norm,
    ) -> None:
        """`rotate_and_store` for latent attention, where D is the latent vector's rank + 2P.

        latents [T, D] go to cache [1, S, 1, D], with the vector normalized and the rest turned. turning
        [T, H, 2P] is turned into the last columns of queries [T, H, D]. Those two inputs may be strided.
        """

    def attend_latents(self, queries: Tensor, cache: Tensor, plan: Any, scale: float, rank: int) -> Tensor:
        """Causal attention in which a key's first `rank` columns are its value. Returns [T, H, rank]."""

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        """Multiplies x [T, width] by sigmoid(gates), in place. `gates` may have any stride between tokens."""

    def pack_states(self, counts: Ints, states: Ints, size: int) -> Ints:
        """For spans of so many tokens. states is [2, spans]: those to read (-1 for zeros) and to write.

        A span may read the state that the one before it writes, if each has one token.
        """

    def packed_states_limit(self, size: int) -> int:
        """The most words that `pack_states` returns for this size."""

    def plan_states(self, packed: Tensor, rows: int) -> Any:
        """Turns the uploaded `pack_states`, of at most so many spans, into a plan for `gated_delta`."""

    def gated_delta(
        self, x: Tensor, recurrence: Tensor, history: Tensor, plan: Any, rule: DeltaRule
    ) -> Tensor:
        """Takes the inputs [T, C + H * Dv + 2H], writes each span's new state, and returns [T, H * Dv].

        recurrence is [states, H, Dk, Dv] float32. history is [states, H, taps - 1, 2 Dk + Dv]: each head has
        its own copy of the last q and k, so that heads can be updated in place, each by itself.
        """

    def route(self, logits: Tensor, routing: Routing) -> Picks:
        """logits is [T, E or more]. Of two equally likely experts, the first wins."""

    def route_by_sigmoid(self, logits: Tensor, routing: SigmoidRouting) -> Picks:
        """logits is [T, E or more]. Of two equal groups or experts, the first wins."""

    def mix_experts(self, x: Tensor, picks: Picks, experts: Experts, residual: Tensor) -> Tensor:
        """Adds the weighted results of each token's experts to `residual`, in place."""

    def sample(self, logits: Tensor, params: Tensor, rows: RowState) -> Tensor:
        """Chooses a token for each of logits [n, V], by params [n, SAMPLING_WORDS] int32. Returns [n] int32.

        It records the token in its row's `last_tokens` and `history`, and leaves the logits as they are.
        Where no token can be chosen, as with NaN logits, it returns -1 and records token 0.
        """
