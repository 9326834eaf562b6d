"""Builds the model that a checkpoint describes, on a device."""

import logging

import torch
from tqdm import tqdm

from ..errors import StartupError
from ..kernels.interface import Kernels
from .checkpoint import Checkpoint
from .decoder import Decoder
from .dtypes import choose_dtype
from .encoder_decoder import Seq2Seq
from .interface import Model
from .reader import Reader
from .shards import Shards
from .spec import DecoderSpec
from .weights import Placeholders, RandomValues, Source, Weights

log = logging.getLogger(__name__)


def load_model(
    checkpoint: Checkpoint,
    kernels: Kernels,
    device: torch.device,
    dtype: str,
    max_context: int | None,
    random_weights: bool,
    free_bytes: int,
) -> Model:
    spec = checkpoint.spec
    chosen = choose_dtype(dtype, checkpoint.config.dtype, spec.overflows_float16, device)
    context_length = min(spec.context_length, max_context or spec.context_length)

    def build(source: Source) -> Model:
        weights = Weights(source, spec, checkpoint.layout, kernels, chosen)
        if isinstance(spec, DecoderSpec):
            return Decoder(spec, weights, context_length)
        return Seq2Seq(spec, weights, context_length)

    build(needed := Placeholders())
    name = str(chosen).removeprefix("torch.")
    if needed.bytes > free_bytes:
        halved = chosen == torch.float32 and needed.bytes // 2 <= free_bytes
        raise StartupError(
            f"The weights of {checkpoint.source} take {_size(needed.bytes)} in {name}, and {device} has "
            f"{_size(free_bytes)} free. "
            + (f"With --dtype bfloat16 they take {_size(needed.bytes // 2)}." if halved else _ELSEWHERE)
        )
    log.info("Loading %s: %s of weights in %s on %s", checkpoint.source, _size(needed.bytes), name, device)
    try:
        if random_weights:
            return build(RandomValues(device))
        shards = Shards(checkpoint.files)
        # disable=None shows the bar only on a terminal.
        with tqdm(
            desc="Loading", total=needed.bytes, unit="B", unit_scale=True, leave=False, disable=None
        ) as bar:
            reader = Reader(shards, checkpoint.layout, device, bar.update)
            model = build(reader)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"{device} ran out of memory while loading {_size(needed.bytes)} of weights. {_ELSEWHERE}"
        ) from error
    reader.check_all_read()
    return model


_ELSEWHERE = "Free some memory, or choose a smaller model or a larger device."


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
