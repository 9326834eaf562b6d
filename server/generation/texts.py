"""Tokenizes and detokenizes whole inputs within their limits, and away from the event loop."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from .. import limits
from ..text.conversation import Chat
from ..text.detokenizer import Detokenizer
from .model import ServedModel
from .query import Text

# Several, so that short prompts get past a long one. Threads start only when they are needed.
_workers = ThreadPoolExecutor(max_workers=4, thread_name_prefix="tokenizer")

# Up to this many bytes, tokenizing is quicker than the trip to another thread.
_INLINE_BYTES = 256


def tokenize(source: Text | Chat, model: ServedModel) -> asyncio.Future[list[int]]:
    loop = asyncio.get_running_loop()
    max_bytes = limits.text_bytes(model.info.context_length)
    if isinstance(source, Chat):
        template = model.require_chat_template()
        template.check(source, max_bytes)
        return loop.run_in_executor(_workers, template.encode, source)

    tokenizer = model.require_tokenizer("prompt")
    size = len(source.text.encode())
    limits.check_bytes("prompt", size, max_bytes)
    if size > _INLINE_BYTES:
        return loop.run_in_executor(_workers, tokenizer.encode, source.text, source.add_special_tokens)
    done: asyncio.Future[list[int]] = loop.create_future()
    done.set_result(tokenizer.encode(source.text, source.add_special_tokens))
    return done


async def offsets(text: str, model: ServedModel) -> list[int] | None:
    """`Tokenizer.offsets`, of a prompt that has passed `tokenize`."""
    tokenizer = model.require_tokenizer("prompt")
    return await asyncio.get_running_loop().run_in_executor(_workers, tokenizer.offsets, text)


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
