"""Builds an engine: loads the model, sizes the pools from the memory that is left, and warms up."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from .. import kernels
from ..checkpoints import peft, quantization
from ..checkpoints.adapters import AdapterBank
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.model_loader import load_model
from ..checkpoints.tensor_files import TensorFiles
from ..errors import StartupError
from ..kernels.quantized import FP8
from ..models.pooling import Pooled
from ..models.predictor import WithPredictor
from ..models.spec import DecoderSpec, EncoderSpec
from ..parallel.group import Ranks
from .cache.cache import Cache
from .cache.pools import PoolSizes
from .engine import Engine
from .options import EngineInfo, EngineOptions
from .runner import hardware, logprobs, sizing, warmup
from .runner.mtp import MtpDrafter
from .runner.parallel_worker import ParallelWorker
from .runner.pictures import Features
from .runner.pooler import Pooler
from .runner.rows import Rows
from .runner.runner import Runner
from .runner.sampler import Sampler
from .runner.worker import Worker
from .scheduler.drafts import Drafter, NgramDrafter, Speculation
from .scheduler.scheduler import Scheduler
from .scheduler.step_sizes import StepSizes

if TYPE_CHECKING:
    from ..checkpoints.images import ImageEncoder

log = logging.getLogger(__name__)


def build_engine(checkpoint: Checkpoint, options: EngineOptions, ranks: Ranks | None = None) -> Engine:
    device = ranks.device if ranks else hardware.choose_device(options.device)
    with _starting(device):
        worker = _load(checkpoint, options, device, ranks)
        model = worker.model
        runner: Runner[Any] = Pooler(worker, model) if isinstance(model, Pooled) else Sampler(worker)
        speculation = _speculation(worker, runner, options) if isinstance(runner, Sampler) else None
        images = _load_images(checkpoint, options, worker)
        sizes = _make_ready(worker, options, ranks, runner.rehearse, images, sees=images is not None)
        info = _describe(checkpoint, worker, sizes.slots, images)
        experts = isinstance(checkpoint.spec, DecoderSpec) and checkpoint.spec.has_experts

        def new_scheduler() -> Scheduler:
            cache = Cache(
                model.memory,
                sizes,
                info.step_tokens,
                options.prefix_cache,
                info.adapters.slots if info.adapters else 0,
            )
            return Scheduler(info.max_running, StepSizes(info.step_tokens, experts), cache, speculation)

        if device.type == "cuda" and not warmup.run_worst_case(runner, new_scheduler(), info):
            raise StartupError(
                f"The model's logits are not finite in {info.dtype}. Try --dtype bfloat16 or float32."
            )
    log.info("%s on %s", sizing.describe(sizes, worker.slot_bytes), device)
    return Engine(info, new_scheduler(), runner)


def build_follower(checkpoint: Checkpoint, options: EngineOptions, ranks: Ranks) -> ParallelWorker:
    with _starting(ranks.device):
        worker = _load(checkpoint, options, ranks.device, ranks)
        _make_ready(worker, options, ranks, lambda: None, None, sees=checkpoint.vision is not None)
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
    adapters = _adapter_bank(checkpoint, options)
    model = load_model(
        checkpoint,
        backend,
        device,
        free,
        dtype=options.dtype,
        quantize=options.quantize,
        max_context=min(filter(None, (options.max_context, options.kv_slots)), default=None),
        random_weights=options.random_weights,
        predictor=options.speculate == "mtp",
        adapters=adapters,
        ranks=ranks,
    )
    # A CPU's steps are short because every stream waits for one, but some inputs must fit in one step.
    on_cpu = 2048 if model.memory.start_token is not None else 384 if model.memory.whole_pictures else 256
    step_tokens = options.step_tokens or (8192 if device.type == "cuda" else on_cpu)
    if model.memory.bidirectional:
        step_tokens = options.step_tokens or max(step_tokens, 2 * model.dimensions.context_length)
    # Every running request decodes in every step.
    rows_by_default = sizing.default_rows(model, device, free, hardware.free_bytes(device) // sharers)
    count = min(options.max_running or rows_by_default, step_tokens)
    kv_dtype = FP8 if options.kv_dtype == "fp8" else model.dtype
    samples = checkpoint.pooling is None and (ranks is None or ranks.rank == 0)
    tables, vocab_size = model.memory.tables, model.dimensions.vocab_size if samples else 0
    context = model.dimensions.context_length + 1  # a row may also hold a start token
    # A spare row for each token of the largest step that is still bound by reading the weights.
    spare = min(max(32 if device.type == "cuda" else 8, options.draft_tokens + 1), step_tokens)
    spare = spare if options.speculate else 0
    if ranks is None:
        rows = Rows(tables, count, context, vocab_size, device, spare)
        return Worker(model, backend, rows, step_tokens, kv_dtype, adapters)
    (count,) = ranks.smallest("load its weights", count)
    rows = Rows(tables, count, context, vocab_size, device, spare)
    return ParallelWorker(model, backend, rows, step_tokens, kv_dtype, adapters, ranks)


def _load_images(checkpoint: Checkpoint, options: EngineOptions, worker: Worker) -> "ImageEncoder | None":
    if checkpoint.vision is None:
        return None
    from ..checkpoints.images import ImageEncoder  # which imports much of transformers

    images = ImageEncoder(checkpoint, checkpoint.vision, worker.model.dtype, worker.device)
    if not (options.random_weights or images.load(TensorFiles(checkpoint.files))):
        return None
    worker.features, images.between_layers = Features(images), lambda: worker.between_layers()
    return images


def _adapter_bank(checkpoint: Checkpoint, options: EngineOptions) -> AdapterBank | None:
    if not options.max_loras and checkpoint.adapter is None:
        return None
    if checkpoint.pooling or not isinstance(checkpoint.spec, DecoderSpec):
        raise StartupError("LoRA adapters work only on decoders that generate. Merge this one into its base.")
    own_rank = peft.largest_rank(checkpoint.adapter) if checkpoint.adapter else 0
    max_rank = max(own_rank, options.max_lora_rank if options.max_loras else 0)
    return AdapterBank(options.max_loras or 1, max_rank, checkpoint.tensor_names.prefix)


def _speculation(worker: Worker, runner: Sampler, options: EngineOptions) -> Speculation | None:
    drafter: Drafter = NgramDrafter()
    if isinstance(worker.model, WithPredictor):
        drafter = mtp = MtpDrafter(worker.model, worker)
        runner.after_sampling = mtp.follow
    return Speculation(drafter, options.draft_tokens, worker.rows.spare) if options.speculate else None


def _make_ready(
    worker: Worker,
    options: EngineOptions,
    ranks: Ranks | None,
    rehearse: Callable[[], None],
    images: "ImageEncoder | None",
    sees: bool,
) -> PoolSizes:
    """Compiles the kernels, allocates the pools and captures the graphs."""
    on_gpu, began = worker.device.type == "cuda", time.monotonic()
    working_bytes = logprobs.working_bytes(worker.model.dimensions.vocab_size)
    whole = worker.model.memory.whole_pictures
    largest = images.largest() if images is not None and (whole or on_gpu) else None
    least_chunk = largest.tokens if largest is not None and whole else 0
    if (least := least_chunk + worker.rows.count) > len(worker.hidden):
        raise StartupError(
            f"This model computes an image in one step, beside the running requests. Give --step-tokens "
            f"{least} or more, lower --max-running, or serve with --no-images."
        )
    if on_gpu:
        torch.set_num_threads(1)  # idle OpenMP threads would spin after every large upload
        # A step with pictures runs outside the graphs, and cannot use their memory.
        working_bytes += warmup.compile_kernels(worker, rehearse, copies=1 + sees)
        if images is not None and largest is not None:
            working_bytes += warmup.encoder_bytes(lambda: images.encode(largest), len(worker.hidden))
    free = hardware.free_bytes(worker.device) // (ranks.sharers if ranks else 1)
    sizes = sizing.size_pools(worker, options, free, working_bytes, least_chunk)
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


def _describe(
    checkpoint: Checkpoint, worker: Worker, slots: int, images: "ImageEncoder | None"
) -> EngineInfo:
    model, step_tokens = worker.model, len(worker.hidden)
    has_encoder = model.memory.start_token is not None
    context_length = min(model.dimensions.context_length, slots - has_encoder)
    if model.memory.bidirectional:
        context_length = min(context_length, step_tokens)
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
        hidden_size=model.dimensions.hidden_size,
        token_types=checkpoint.spec.token_types if isinstance(checkpoint.spec, EncoderSpec) else 1,
        adapters=worker.adapters,
        images=images,
        task=checkpoint.pooling.task if checkpoint.pooling else "generate",
    )
