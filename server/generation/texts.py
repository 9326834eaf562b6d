"""Tokenizes and detokenizes whole inputs within their limits, and away from the event loop."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

from .. import lanes, limits
from ..text.conversation import Chat
from ..text.detokenizer import Detokenizer
from . import images
from .ledger import Hold
from .model import ServedModel
from .query import Text

# Up to this many bytes, tokenizing is quicker than the trip to another thread.
_INLINE_BYTES = 256


def tokenize(source: Text | Chat, model: ServedModel, hold: Hold | None = None) -> asyncio.Future[Any]:
    """It gives a list of ids, which is a `Prompt` if there are images."""
    max_bytes = limits.text_bytes(model.info.context_length)
    if isinstance(source, Chat):
        if has_images := any(message.images for message in source.messages):
            images.check(source, model)
        template = model.require_chat_template()
        size = template.check(source, max_bytes)
        if has_images:
            return asyncio.create_task(
                images.tokenize(source, size, max_bytes + limits.MARKUP_BYTES, model, hold)
            )
        return lanes.run(size, partial(template.encode, source, max_bytes + limits.MARKUP_BYTES))

    tokenizer = model.require_tokenizer("prompt")
    size = len(source.text if source.text.isascii() else source.text.encode())  # without a copy, if it can
    limits.check_bytes("prompt", size, max_bytes)
    if size > _INLINE_BYTES:
        return lanes.run(size, partial(tokenizer.encode, source.text, source.add_special_tokens))
    done: asyncio.Future[list[int]] = asyncio.get_running_loop().create_future()
    done.set_result(tokenizer.encode(source.text, source.add_special_tokens))
    return done


async def offsets(text: str, model: ServedModel) -> list[int] | None:
    """`Tokenizer.offsets`, of a prompt that has passed `tokenize`."""
    tokenizer = model.require_tokenizer("prompt")
    return await lanes.run(len(text), partial(tokenizer.offsets, text))


async def detokenize(ids: Sequence[int], keep_special: bool, model: ServedModel) -> str:
    detokenizer = Detokenizer(model.require_tokenizer("token_ids"), keep_special)
    limits.check_count("token_ids", ids, limits.text_bytes(model.info.context_length))
    pieces = []
    for start in range(0, len(ids), 1024):
        chunk = ids[start : start + 1024]
        limits.check_token_ids("token_ids", chunk, model.info.vocab_size)
        pieces.append(detokenizer.add(chunk))
        await asyncio.sleep(0)
    return "".join(pieces) + detokenizer.flush()
