"""Builds an engine: loads the model, sizes the pool from the memory that is left, and warms up."""

import logging
import time

import torch

from .. import kernels
from ..errors import StartupError
from ..models.checkpoint import Checkpoint
from ..models.interface import EncoderDecoder, Model
from ..models.loading import load_model
from . import hardware, scoring, warmup
from .engine import Engine
from .options import EngineInfo, EngineOptions
from .runner import Runner
from .scheduler import Limits, Scheduler

log = logging.getLogger(__name__)

_GIB = 1 << 30


def build_engine(checkpoint: Checkpoint, options: EngineOptions) -> Engine:
    device = hardware.choose_device(options.device)
    torch.set_num_threads(hardware.usable_cores())
    try:
        with torch.inference_mode():
            return _build(checkpoint, options, device)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"{device} ran out of memory while starting. Lower --memory-fraction, --kv-slots, --step-tokens "
            "or --max-running, or stop the other programs that use it."
        ) from error


def _build(checkpoint: Checkpoint, options: EngineOptions, device: torch.device) -> Engine:
    on_gpu = device.type == "cuda"
    backend = kernels.for_device(device)
    max_context = min(filter(None, (options.max_context, options.kv_slots)), default=None)
    free = hardware.free_bytes(device)
    model = load_model(checkpoint, backend, device, options.dtype, max_context, options.random_weights, free)
    start_token = model.start_token if isinstance(model, EncoderDecoder) else None

    # A CPU's steps are short because an abort waits for one, but an encoder needs its prompt in one step.
    step_tokens = options.step_tokens or (8192 if on_gpu else 256 if start_token is None else 2048)
    # Every running request decodes in every step.
    rows = min(options.max_running or _default_rows(device, free), step_tokens)
    # An encoder-decoder's row also holds its start token.
    runner = Runner(model, backend, device, rows, step_tokens, model.dimensions.context_length + 1)

    began = time.monotonic()
    working_bytes = scoring.working_bytes(model.dimensions.vocab_size)
    if on_gpu:
        torch.set_num_threads(1)  # idle OpenMP threads would spin after every large upload
        working_bytes += warmup.compile_kernels(runner)
    slots = _size_pool(model, options, device, rows, working_bytes)
    runner.allocate_cache(slots)

    context_length = min(model.dimensions.context_length, slots if start_token is None else slots - 1)
    max_prompt_tokens = context_length if start_token is None else min(context_length, step_tokens - 1)
    limits = Limits(slots, rows, step_tokens, options.prefix_cache and start_token is None, start_token)
    dtype = str(model.dtype).removeprefix("torch.")
    if on_gpu:
        compiled = time.monotonic()
        warmup.capture_graphs(runner)
        if not warmup.run_worst_case(runner, limits, max_prompt_tokens):
            raise StartupError(
                f"The model's logits are not finite in {dtype}. Try --dtype bfloat16 or float32."
            )
        log.info("Kernels took %.1f s and graphs %.1f s", compiled - began, time.monotonic() - compiled)
    log.info("%s KV slots (%.1f GiB) on %s", f"{slots:,}", runner.cache.nbytes / _GIB, device)

    info = EngineInfo(
        architecture=checkpoint.config.model_type,
        device=str(device),
        dtype=dtype,
        vocab_size=model.dimensions.vocab_size,
        context_length=context_length,
        max_prompt_tokens=max_prompt_tokens,
        encoder_decoder=start_token is not None,
        kv_slots=slots,
        max_running=rows,
        step_tokens=step_tokens,
    )
    return Engine(info, Scheduler(limits), runner)


def _default_rows(device: torch.device, free_bytes: int) -> int:
    """A row can take 2 MiB, which a small card would rather spend on slots."""
    if device.type != "cuda":
        return 64
    return 1024 if free_bytes > 32 * _GIB else 256


def _size_pool(
    model: Model, options: EngineOptions, device: torch.device, rows: int, working_bytes: int
) -> int:
    shape = model.dimensions
    slot_bytes = shape.layers * 2 * shape.heads.kv * shape.heads.size * model.dtype.itemsize
    free = hardware.free_bytes(device)
    fitting = max(0, free - working_bytes) // slot_bytes
    if options.kv_slots is not None:
        if options.kv_slots > fitting:
            raise StartupError(
                f"--kv-slots {options.kv_slots} needs {options.kv_slots * slot_bytes / _GIB:.1f} GiB, and "
                f"{device} has {fitting * slot_bytes / _GIB:.1f} GiB to spare. At most {fitting} slots fit."
            )
        return options.kv_slots
    # A CPU shares its memory with everything else on the machine.
    fraction = options.memory_fraction or (0.97 if device.type == "cuda" else 0.3)
    if fitting * fraction < 16:
        raise StartupError(
            f"{device} has {free / _GIB:.1f} GiB free after loading the weights, and a step needs "
            f"{working_bytes / _GIB:.1f} GiB, which leaves no room for KV slots. Free some memory, use a "
            "smaller model, or lower --step-tokens and --max-running."
        )
    return min(int(fitting * fraction), rows * (shape.context_length + 1))
