"""Loads everything that serving needs. It is slow and blocks, so it runs on a thread of its own."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ..errors import BadAdapterError, StartupError, summarize
from ..generation.adapters import AdapterFolder
from ..generation.defaults import Defaults
from ..generation.model import ServedModel
from ..text.constraints.compiler import Compiler
from ..text.eos import find_eos_ids
from ..text.tokenizer_loading import load_chat_template, load_tokenizer
from .settings import Settings

if TYPE_CHECKING:
    from ..checkpoints.checkpoint import Checkpoint
    from ..engine.engine import Engine
    from ..parallel.group import Ranks

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    engine: "Engine"
    model: ServedModel
    ranks: "Ranks | None"


async def load(settings: Settings, on_rank_lost: Callable[[str], None]) -> Loaded:
    """Cancelling this abandons the thread, which is a daemon so that it cannot keep the process alive."""
    loop = asyncio.get_running_loop()
    result: Future[Loaded] = Future()
    result.set_running_or_notify_cancel()

    def on_loss(reason: str) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(on_rank_lost, reason)

    def work() -> None:
        try:
            result.set_result(_load(settings, on_loss))
        except BadAdapterError as error:
            result.set_exception(StartupError(f"The adapter {settings.model} {error}."))
        except Exception as error:
            result.set_exception(error)
        except BaseException as error:  # a Rust library's panic, or a checkpoint's code that calls exit
            result.set_exception(RuntimeError(summarize(error)))

    threading.Thread(target=work, name="loader", daemon=True).start()
    return await asyncio.wrap_future(result)


def _load(settings: Settings, on_loss: Callable[[str], None]) -> Loaded:
    # These import torch, which takes seconds that Health should not wait for.
    from ..checkpoints.checkpoint import Checkpoint
    from ..engine.startup import build_engine
    from .joining import lead

    # The quick parts come first, so that a mistake in them does not wait for the weights.
    if settings.lora_dir and not (settings.lora_dir.is_dir() and os.access(settings.lora_dir, os.R_OK)):
        raise StartupError(f"--lora-dir {settings.lora_dir} is not a folder that can be read.")
    checkpoint = Checkpoint.open(settings.model, settings.revision, settings.engine.images)
    tokenizer = load_tokenizer(checkpoint, settings.tokenizer, settings.trust_remote_code)
    vision = checkpoint.vision
    chat_template = load_chat_template(
        tokenizer, settings.chat_template, (vision.placeholder, vision.token) if vision else ()
    )
    vocab_size = checkpoint.spec.vocab_size
    call_ends = chat_template.format.turn_ends if chat_template else []
    eos_ids = find_eos_ids([*checkpoint.eos_ids, *call_ends], tokenizer, settings.eos_tokens, vocab_size)
    defaults = Defaults(checkpoint.generation_config, vocab_size, eos_ids, tokenizer is not None)
    if tokenizer is None:
        log.info("%s has no tokenizer, so it takes and returns token ids only", settings.model)

    ranks = lead(settings, checkpoint, on_loss) if settings.engine.tensor_parallel > 1 else None
    engine = build_engine(checkpoint, settings.engine, ranks)
    if not settings.engine.random_weights:
        checkpoint.files.mark_whole()
    compiler = (
        Compiler(tokenizer, vocab_size, eos_ids) if tokenizer and eos_ids and not checkpoint.pooling else None
    )
    model = ServedModel(
        settings.name,
        engine.info,
        eos_ids,
        defaults,
        tokenizer,
        chat_template,
        compiler,
        settings.aliases,
        checkpoint.pooling,
    )
    return Loaded(engine, _with_adapters(model, checkpoint, settings), ranks)


def _with_adapters(model: ServedModel, checkpoint: "Checkpoint", settings: Settings) -> ServedModel:
    from ..checkpoints.files import Files

    if (bank := model.info.adapters) is None:
        return model
    if checkpoint.adapter is not None:
        model = replace(model, adapter=bank.read(checkpoint.adapter))
        checkpoint.adapter.mark_whole()
    if settings.lora_dir is not None:
        folder = AdapterFolder(
            settings.lora_dir, lambda path: bank.read(Files(path.name, path)), 2 * bank.slots
        )
        model = replace(model, adapters=folder)
    return model
