"""What a family says about its models. Fields name mathematics, never a family."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from ..errors import StartupError
from ..kernels.interface import Activation, Heads
from .rope import Rotary


@dataclass(frozen=True)
class Attention:
    rotary: Rotary | None = None
    scale: float | None = None  # None is 1 / sqrt(head size)
    window: int = 0  # a query sees this many keys, its own included; 0 is all
    softcap: float = 0.0
    alibi: bool = False
    sinks: bool = False  # each head has a learned score that shares in its softmax, and has no value
    heads: Heads | None = None  # None is the model's
    head_norms: bool = False  # an RMSNorm over each query and key head
    value_norm: bool = False  # and one over each value head, which has no weight
    keys_as_values: bool = False  # one projection makes both
    cache_of: int | None = None  # the layer whose keys and values it reads; only the last layers may
    gated: bool = False  # its result is multiplied by the sigmoid of a fourth projection
    whole_pictures: bool = False  # within a picture, it attends both ways
    qkv_bias: bool = False
    out_bias: bool = False


@dataclass(frozen=True)
class LatentAttention:
    """Every head's key and value come from one latent vector. Heads share the part of a key that turns."""

    rotary: Rotary
    scale: float
    rank: int  # of the latent vector
    query_rank: int  # of the one that queries are made from; 0 if they come from the input
    key_size: int  # without the part that turns
    value_size: int


@dataclass(frozen=True)
class GatedDelta:
    """Gated DeltaNet, which `DeltaRule` defines."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise StartupError(
                f"config.json has {self.value_heads} linear value heads, which {self.key_heads} key heads "
                "cannot share evenly."
            )


@dataclass(frozen=True)
class Dense:
    width: int
    activation: Activation
    gated: bool = False
    bias: bool = False


@dataclass(frozen=True)
class SigmoidRouter:
    """`SigmoidRouting` defines it."""

    groups: int
    top_groups: int
    scale: float


@dataclass(frozen=True)
class Mixture:
    """Gated networks, of which a router picks `top_k` for each token."""

    width: int
    activation: Activation
    experts: int
    top_k: int
    renormalize: bool
    shared: bool = False  # every token also takes one more
    bias: bool = False  # on the router's logits, and on both matrices of each expert
    router: SigmoidRouter | None = None  # None is a softmax, which `Routing` defines

    def __post_init__(self) -> None:
        if self.router is None:
            return
        groups, top_groups = self.router.groups, self.router.top_groups
        if self.experts % groups or top_groups > groups or self.top_k > self.experts // groups * top_groups:
            raise StartupError(
                f"config.json picks {self.top_k} of {self.experts} experts from {top_groups} of {groups} "
                "equal groups, which cannot be done."
            )


@dataclass(frozen=True)
class DenseAndMixture:
    dense: Dense
    mixture: Mixture


@dataclass(frozen=True)
class LayerEmbeddings:
    """Makes a token's input to every `LayerInput`."""

    vocab_size: int
    layers: int
    width: int


@dataclass(frozen=True)
class LayerInput:
    width: int
    activation: Activation


@dataclass(frozen=True)
class Rescale:
    """The residual stream is multiplied by a learned number."""


@dataclass(frozen=True)
class PictureFeatures:
    """A picture's tokens gain what the image encoder saw at one of its earlier layers."""

    level: int  # from 1


Extra = LayerEmbeddings | LayerInput | Rescale | PictureFeatures


@dataclass(frozen=True)
class Layer:
    mixer: Attention | LatentAttention | GatedDelta
    feed_forward: Dense | Mixture | DenseAndMixture
    before: tuple[Extra, ...] = ()
    after: tuple[Extra, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Spec:
    vocab_size: int
    hidden_size: int
    heads: Heads
    context_length: int
    norm_eps: float
    tied_head: bool
    overflows_float16: bool = False  # trained activations pass 65,504

    def __post_init__(self) -> None:
        query, kv, _ = self.heads
        if query % kv:
            raise StartupError(
                f"config.json has {query} query heads, which {kv} key heads cannot share evenly."
            )


@dataclass(frozen=True, kw_only=True)
class DecoderSpec(Spec):
    layers: tuple[Layer, ...]
    centered_norms: bool = False  # LayerNorm with a bias, not RMSNorm
    learned_positions: bool = False
    embedding_scale: float = 1.0
    embedding_norm: bool = False
    post_norms: bool = False  # each block's result is normalized before it joins the residual
    parallel_blocks: bool = False  # both blocks read the layer's input
    logit_softcap: float = 0.0
    predictor: Layer | None = None  # its multi-token prediction layer
    rope_axes: tuple[int, ...] = ()  # for each pair: 1 follows a picture's rows, 2 its columns, and 0 neither

    @property
    def has_experts(self) -> bool:
        return not all(isinstance(layer.feed_forward, Dense) for layer in self.layers)


@dataclass(frozen=True, kw_only=True)
class EncoderDecoderSpec(Spec):
    encoder_layers: int
    decoder_layers: int
    feed_forward: Dense
    distance_buckets: int
    max_distance: int  # keys further away than this share the last bucket
    start_token: int


@dataclass(frozen=True, kw_only=True)
class EncoderSpec(Spec):
    layers: int
    feed_forward: Dense
    token_types: int
    first_position: int  # the row of the learned positions at which a text starts


@dataclass(frozen=True)
class Pooling:
    """How a prompt's hidden states become one vector. `score` is a cross-encoder's logit."""

    mode: Literal["cls", "mean", "max", "lasttoken", "score"]
    normalize: bool = False
    longest: int | None = None  # tokens
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name; "" is the default

    @property
    def task(self) -> str:
        return "rerank" if self.mode == "score" else "embed"


_ACTIVATIONS: dict[str, Activation] = {
    **{name: name for name in get_args(Activation) if name != "clamped_swiglu"},
    "swish": "silu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def activation(name: str) -> Activation:
    """Translates the name that config.json uses."""
    if name not in _ACTIVATIONS:
        raise StartupError(f"The activation {name!r} is not supported. Supported: {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def require(config: object, **settings: object) -> None:
    """Refuses a config that sets any of these otherwise, since ignoring it would give wrong output."""
    for name, supported in settings.items():
        value = getattr(config, name, None)
        if value is not None and value != supported:
            raise StartupError(f"config.json sets {name} to {value!r}. Only {supported!r} is supported.")
