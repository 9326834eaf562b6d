"""Loads everything that serving needs. It is slow and blocks, so it runs on a thread of its own."""

import asyncio
import logging
import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING

from .generation.constraints.compiler import Compiler
from .generation.model import ServedModel
from .generation.sampling import checkpoint_defaults
from .generation.tokenizer_loading import load_chat_template, load_tokenizer
from .settings import Settings

if TYPE_CHECKING:
    from .engine.engine import Engine

log = logging.getLogger(__name__)


async def load(settings: Settings) -> tuple["Engine", ServedModel]:
    """Cancelling this abandons the thread, which is a daemon so that it cannot keep the process alive."""
    result: Future[tuple[Engine, ServedModel]] = Future()
    result.set_running_or_notify_cancel()

    def work() -> None:
        try:
            result.set_result(_load(settings))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=work, name="loader", daemon=True).start()
    return await asyncio.wrap_future(result)


def _load(settings: Settings) -> tuple["Engine", ServedModel]:
    # These import torch, which takes seconds that Health should not wait for.
    from .engine.startup import build_engine
    from .models.checkpoint import Checkpoint

    # The quick parts come first, so that a mistake in them does not wait for the weights.
    checkpoint = Checkpoint.open(settings.model, settings.revision)
    defaults = checkpoint_defaults(checkpoint.generation_config)
    tokenizer = load_tokenizer(checkpoint, settings.tokenizer, settings.trust_remote_code)
    chat_template = load_chat_template(tokenizer, settings.chat_template)
    if tokenizer is None:
        log.info("%s has no tokenizer, so it takes and returns token ids only", settings.model)

    engine = build_engine(checkpoint, settings.engine)
    eos_ids = frozenset(token for token in checkpoint.eos_ids if 0 <= token < engine.info.vocab_size)
    compiler = Compiler(tokenizer, engine.info.vocab_size, eos_ids) if tokenizer and eos_ids else None
    model = ServedModel(settings.name, engine.info, eos_ids, defaults, tokenizer, chat_template, compiler)
    return engine, model
