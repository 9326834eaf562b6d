"""Builds an engine: loads the model, sizes the pools from the memory that is left, and warms up."""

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
from ..parallel.group import Ranks
from .cache.cache import Cache
from .cache.pools import PoolSizes
from .engine import Engine
from .options import EngineInfo, EngineOptions
from .runner import hardware, logprobs, sizing, warmup
from .runner.parallel_worker import ParallelWorker
from .runner.rows import Rows
from .runner.runner import Runner
from .runner.worker import Worker
from .scheduler.scheduler import Limits, Scheduler

log = logging.getLogger(__name__)


def build_engine(checkpoint: Checkpoint, options: EngineOptions, ranks: Ranks | None = None) -> Engine:
    device = ranks.device if ranks else hardware.choose_device(options.device)
    with _starting(device):
        worker = _load(checkpoint, options, device, ranks)
        model, runner = worker.model, Runner(worker)
        sizes = _make_ready(worker, options, ranks, runner.rehearse_scoring)
        info = _describe(checkpoint, worker, sizes.slots)

        def new_scheduler() -> Scheduler:
            cache = Cache(model.memory, sizes, info.step_tokens, options.prefix_cache)
            return Scheduler(Limits(info.max_running, info.step_tokens), cache)

        if device.type == "cuda" and not warmup.run_worst_case(runner, new_scheduler(), info):
            raise StartupError(
                f"The model's logits are not finite in {info.dtype}. Try --dtype bfloat16 or float32."
            )
    log.info("%s on %s", sizing.describe(sizes, worker.slot_bytes), device)
    return Engine(info, new_scheduler(), runner)


def build_follower(checkpoint: Checkpoint, options: EngineOptions, ranks: Ranks) -> ParallelWorker:
    with _starting(ranks.device):
        worker = _load(checkpoint, options, ranks.device, ranks)
        _make_ready(worker, options, ranks, lambda: None)
    assert isinstance(worker, ParallelWorker)
    return worker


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
) -> Worker:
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
    on_cpu = 256 if model.memory.start_token is None else 2048
    step_tokens = options.step_tokens or (8192 if device.type == "cuda" else on_cpu)
    # Every running request decodes in every step.
    rows_by_default = sizing.default_rows(model, device, free, hardware.free_bytes(device) // sharers)
    count = min(options.max_running or rows_by_default, step_tokens)
    kv_dtype = FP8 if options.kv_dtype == "fp8" else model.dtype
    tables, vocab_size = model.memory.tables, model.dimensions.vocab_size
    context = model.dimensions.context_length + 1  # a row may also hold a start token
    if ranks is None:
        return Worker(model, backend, Rows(tables, count, context, vocab_size, device), step_tokens, kv_dtype)
    sampled_from = vocab_size if ranks.rank == 0 else 0
    (count,) = ranks.smallest("load its weights", count)
    rows = Rows(tables, count, context, sampled_from, device)
    return ParallelWorker(model, backend, rows, step_tokens, kv_dtype, ranks)


def _make_ready(
    worker: Worker, options: EngineOptions, ranks: Ranks | None, rehearse: Callable[[], None]
) -> PoolSizes:
    """Compiles the kernels, allocates the pools and captures the graphs."""
    on_gpu, began = worker.device.type == "cuda", time.monotonic()
    working_bytes = logprobs.working_bytes(worker.model.dimensions.vocab_size)
    if on_gpu:
        torch.set_num_threads(1)  # idle OpenMP threads would spin after every large upload
        working_bytes += warmup.compile_kernels(worker, rehearse)
    free = hardware.free_bytes(worker.device) // (ranks.sharers if ranks else 1)
    sizes = sizing.size_pools(worker, options, free, working_bytes)
    if ranks:
        sizes = PoolSizes(*ranks.smallest("compile its kernels", *sizes))
    worker.allocate(sizes)
    if on_gpu:
        compiled = time.monotonic()
        warmup.capture_graphs(worker)
        log.info("Kernels took %.1f s and graphs %.1f s", compiled - began, time.monotonic() - compiled)
    if ranks:
        ranks.exchange("capture its graphs")
    return sizes


def _describe(checkpoint: Checkpoint, worker: Worker, slots: int) -> EngineInfo:
    model, step_tokens = worker.model, len(worker.hidden)
    has_encoder = model.memory.start_token is not None
    context_length = min(model.dimensions.context_length, slots - has_encoder)
    return EngineInfo(
        architecture=checkpoint.config.model_type,
        device=str(worker.device),
        dtype=str(model.dtype).removeprefix("torch."),
        vocab_size=model.dimensions.vocab_size,
        context_length=context_length,
        max_prompt_tokens=min(context_length, step_tokens - 1) if has_encoder else context_length,
        encoder_decoder=has_encoder,
        kv_slots=slots,
        max_running=worker.rows.count,
        step_tokens=step_tokens,
    )
