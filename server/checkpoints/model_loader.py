"""Builds the model that a checkpoint describes, on a device."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from ..errors import StartupError
from ..kernels.interface import Kernels
from ..models.decoder import Decoder
from ..models.encoder import Encoder
from ..models.encoder_decoder import Seq2Seq
from ..models.interface import Model
from ..models.pooling import Pooled
from ..models.predictor import WithPredictor
from ..models.spec import DecoderSpec, EncoderDecoderSpec, EncoderSpec
from ..parallel.group import Ranks
from . import quantization
from .adapters import AdapterBank
from .checkpoint import Checkpoint
from .reader import Reader
from .sharding import ShardedDecoder, check_count
from .sources import Placeholders, RandomValues, Source
from .tensor_files import TensorFiles
from .weights import LoadedWeights, Recipe

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 5.0


def load_model(
    checkpoint: Checkpoint,
    kernels: Kernels,
    device: torch.device,
    free_bytes: int,
    *,
    dtype: str = "auto",
    quantize: str | None = None,
    max_context: int | None = None,
    random_weights: bool = False,
    predictor: bool = False,
    adapters: AdapterBank | None = None,
    ranks: Ranks | None = None,
) -> Model:
    spec = checkpoint.spec
    wide = checkpoint.dtype(dtype, device)
    narrow = quantization.choose(quantize, device)
    recipe = Recipe(spec, checkpoint.tensor_names, kernels, wide, narrow, adapters)
    pooling = checkpoint.pooling
    context_length = min(
        filter(None, (spec.context_length, max_context, pooling.longest if pooling else None))
    )

    leads = ranks is None or ranks.rank == 0
    if predictor and not (isinstance(spec, DecoderSpec) and spec.predictor):
        raise StartupError(_NO_PREDICTOR.format(checkpoint.source))
    predictor_names = recipe.tensor_names.under(recipe.tensor_names.predictor)

    def build(source: Source) -> Model:
        weights = LoadedWeights(source, recipe)
        if isinstance(spec, EncoderDecoderSpec):
            return Seq2Seq(spec, weights, context_length)
        if isinstance(spec, EncoderSpec) and pooling:
            return Pooled(Encoder(spec, weights, context_length), pooling, weights)
        assert isinstance(spec, DecoderSpec)
        model = (
            Decoder(spec, weights, context_length)
            if ranks is None
            else ShardedDecoder(source, recipe, context_length, ranks)
        )
        if pooling and leads:
            return Pooled(model, pooling, weights)
        if predictor and leads:
            return WithPredictor(
                model,
                spec,
                LoadedWeights(source, replace(recipe, tensor_names=predictor_names, adapters=None)),
            )
        return model

    if ranks is not None:
        check_count(spec, ranks.count)
    build(needed := Placeholders(checkpoint.format))
    name = " and ".join(sorted(needed.codings)) or str(wide).removeprefix("torch.")
    if needed.bytes > free_bytes:
        halved = name == "float32" and needed.bytes // 2 <= free_bytes
        raise StartupError(
            f"The weights of {checkpoint.source} take {_size(needed.bytes)} in {name}, and {device} has "
            f"{_size(free_bytes)} free. "
            + (f"With --dtype bfloat16 they take {_size(needed.bytes // 2)}." if halved else _ELSEWHERE)
        )
    log.info("Loading %s: %s of weights in %s on %s", checkpoint.source, _size(needed.bytes), name, device)
    try:
        if random_weights:
            return build(RandomValues(device, checkpoint.format))
        reader = Reader(TensorFiles(checkpoint.files), checkpoint.tensor_names, checkpoint.format, device)
        if predictor and not reader.holds(predictor_names.stored("predictor_join")):
            raise StartupError(_NO_PREDICTOR.format(checkpoint.source))
        with _logging_progress(lambda: min(1, reader.values_read / needed.values)):
            model = build(reader)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"{device} ran out of memory while loading {_size(needed.bytes)} of weights. {_ELSEWHERE}"
        ) from error
    if leads:  # the others leave the embedding and the head unread
        reader.check_all_read()
    return model


@contextmanager
def _logging_progress(share: Callable[[], float]) -> Iterator[None]:
    """From a thread of its own, so that a read that is stuck shows as well."""
    done = threading.Event()

    def report() -> None:
        while not done.wait(_PROGRESS_SECONDS):
            log.info("Loaded %.0f%% of the weights", 100 * share())

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()


_NO_PREDICTOR = (
    "--speculate mtp needs the prediction layer of a Qwen3.5, Qwen3.6 or Qwen3-Next checkpoint, and {} has "
    "none. Use --speculate ngram, which works with every model."
)
_ELSEWHERE = (
    "Free some memory, use --quantize or --tensor-parallel, or choose a smaller model or a larger device."
)


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
