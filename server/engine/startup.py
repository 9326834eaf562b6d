"""Builds an engine: loads the model, sizes the pool from the memory that is left, and warms up."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from .. import kernels
from ..checkpoints import quantization
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.model_loader import load_model
from ..errors import StartupError
from ..kernels.quantized import FP8
from ..models.interface import EncoderDecoder
from ..parallel.group import Ranks
from .engine import Engine
from .options import EngineInfo, EngineOptions
from .runner import hardware, logprobs, warmup
from .runner.parallel_worker import SharedPasses
from .runner.rows import Rows
from .runner.runner import Runner
from .runner.worker import Passes
from .scheduler.scheduler import Limits, Scheduler

log = logging.getLogger(__name__)

_GIB = 1 << 30


def build_engine(checkpoint: Checkpoint, options: EngineOptions, ranks: Ranks | None = None) -> Engine:
    device = ranks.device if ranks else hardware.choose_device(options.device)
    with _starting(device):
        passes = _load(checkpoint, options, device, ranks)
        model, runner = passes.model, Runner(passes)
        slots = _make_ready(passes, options, ranks, runner.rehearse_scoring)
        rows, step_tokens = len(passes.rows.state.table), len(passes.hidden)

        start_token = model.start_token if isinstance(model, EncoderDecoder) else None
        context_length = min(model.dimensions.context_length, slots if start_token is None else slots - 1)
        max_prompt_tokens = context_length if start_token is None else min(context_length, step_tokens - 1)
        limits = Limits(slots, rows, step_tokens, options.prefix_cache and start_token is None, start_token)
        dtype = str(model.dtype).removeprefix("torch.")
        if device.type == "cuda" and not warmup.run_worst_case(runner, limits, max_prompt_tokens):
            raise StartupError(
                f"The model's logits are not finite in {dtype}. Try --dtype bfloat16 or float32."
            )
    log.info("%s KV slots (%.1f GiB) on %s", f"{slots:,}", passes.cache.nbytes / _GIB, device)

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


def build_follower(checkpoint: Checkpoint, options: EngineOptions, ranks: Ranks) -> SharedPasses:
    with _starting(ranks.device):
        passes = _load(checkpoint, options, ranks.device, ranks)
        _make_ready(passes, options, ranks, lambda: None)
    assert isinstance(passes, SharedPasses)
    return passes


@contextmanager
def _starting(device: torch.device) -> Iterator[None]:
    try:
        with torch.inference_mode():
            yield
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"{device} ran out of memory while starting. Lower --memory-fraction, --kv-slots, --step-tokens "
            "or --max-running, or stop the other programs that use it."
        ) from error


def _load(
    checkpoint: Checkpoint, options: EngineOptions, device: torch.device, ranks: Ranks | None
) -> Passes:
    sharers = ranks.sharers if ranks else 1
    torch.set_num_threads(max(1, hardware.usable_cores() // sharers))
    if options.kv_dtype == "fp8":
        quantization.require_fp8("--kv-dtype fp8", device, "Leave it out.")
    backend, free = kernels.for_device(device), hardware.free_bytes(device) // sharers
    model = load_model(
        checkpoint,
        backend,
        device,
        free,
        dtype=options.dtype,
        quantize=options.quantize,
        max_context=min(filter(None, (options.max_context, options.kv_slots)), default=None),
        random_weights=options.random_weights,
        ranks=ranks,
    )
    # A CPU's steps are short because every stream waits for one, but an encoder needs its prompt in one step.
    on_cpu = 2048 if isinstance(model, EncoderDecoder) else 256
    step_tokens = options.step_tokens or (8192 if device.type == "cuda" else on_cpu)
    # Every running request decodes in every step.
    count = min(options.max_running or _default_rows(device, free), step_tokens)
    kv_dtype = FP8 if options.kv_dtype == "fp8" else model.dtype
    # An encoder-decoder's row also holds its start token.
    context, vocab_size = model.dimensions.context_length + 1, model.dimensions.vocab_size
    if ranks is None:
        return Passes(model, backend, Rows(count, context, vocab_size, device), step_tokens, kv_dtype)
    sampled_from = vocab_size if ranks.rank == 0 else 0
    rows = Rows(ranks.smallest("load its weights", count), context, sampled_from, device)
    return SharedPasses(model, backend, rows, step_tokens, kv_dtype, ranks)


def _make_ready(
    passes: Passes, options: EngineOptions, ranks: Ranks | None, rehearse: Callable[[], None]
) -> int:
    """Compiles the kernels, allocates the pool and captures the graphs. Returns the number of slots."""
    on_gpu, began = passes.device.type == "cuda", time.monotonic()
    working_bytes = logprobs.working_bytes(passes.model.dimensions.vocab_size)
    if on_gpu:
        torch.set_num_threads(1)  # idle OpenMP threads would spin after every large upload
        working_bytes += warmup.compile_kernels(passes, rehearse)
    free = hardware.free_bytes(passes.device) // (ranks.sharers if ranks else 1)
    slots = _size_pool(passes, options, free, working_bytes)
    if ranks:
        slots = ranks.smallest("compile its kernels", slots)
    passes.allocate_cache(slots)
    if on_gpu:
        compiled = time.monotonic()
        warmup.capture_graphs(passes)
        log.info("Kernels took %.1f s and graphs %.1f s", compiled - began, time.monotonic() - compiled)
    if ranks:
        ranks.exchange("capture its graphs")
    return slots


def _default_rows(device: torch.device, free_bytes: int) -> int:
    """A row can take 2 MiB, which a small card would rather spend on slots."""
    if device.type != "cuda":
        return 64
    return 1024 if free_bytes > 32 * _GIB else 256


def _size_pool(passes: Passes, options: EngineOptions, free: int, working_bytes: int) -> int:
    device, slot_bytes = passes.device, passes.cache[:, :, 0].nbytes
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
    return min(int(fitting * fraction), passes.rows.state.table.numel())
