"""Turns a chat with images into a prompt: decodes each image, and finds the tokens that stand for it."""

import asyncio
import io
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from PIL import Image, ImageOps

from .. import lanes, limits
from ..errors import CallError, Code, invalid
from ..models.memory import Picture
from ..text.conversation import Chat
from .ledger import Hold
from .model import ServedModel

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_THINNEST = 32  # times as long as it is wide. Processors refuse thinner images, or round them to nothing.
_LEAST_SIDE = 4  # pixels. Processors would take a shorter side for the colours.
_threads = ThreadPoolExecutor(2, "images")  # Each may need a gigabyte.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # Our own limit is lower.


class Prompt(list[int]):
    pictures: tuple[tuple[int, Picture], ...] = ()


def check(chat: Chat, model: ServedModel) -> None:
    images = chat.images()
    if model.info.images is None:
        message = "is an image, and this model cannot see: remove it, or call a server whose model can"
        raise CallError(Code.FAILED_PRECONDITION, message, next(iter(images)))
    if len(images) > limits.IMAGES:
        raise invalid("chat", f"has {len(images)} images; the limit is {limits.IMAGES}")


async def tokenize(chat: Chat, size: int, max_bytes: int, model: ServedModel, hold: Hold | None) -> Prompt:
    """Without a hold to count them, the pictures are not kept."""
    encoder, loop, tokens = model.info.images, asyncio.get_running_loop(), 0
    assert encoder is not None
    spellings: list[str] = []
    tiles: list[list[Picture]] = []
    for field, image in chat.images().items():
        text, pictures = await loop.run_in_executor(
            _threads, lambda f, d: encoder.prepare(decode(f, d)), field, image.data
        )
        if (tokens := tokens + sum(picture.tokens for picture in pictures)) > limits.IMAGES_TOKENS:
            raise invalid(field, f"brings the images to over {limits.IMAGES_TOKENS} tokens: send fewer")
        spellings.append(text)
        tiles.append(pictures if hold else [])
        if hold:
            hold.count_more(sum(values.nbytes for picture in pictures for values in picture.inputs.values()))
    encode = partial(model.require_chat_template().encode_with_images, chat, max_bytes, spellings)
    ids, order = await lanes.run(size + sum(map(len, spellings)), encode)
    prompt = Prompt(ids)
    if hold:
        token = model.require_tokenizer("chat").token_id(encoder.vision.token)
        if token is None or prompt.count(token) != tokens:
            raise invalid(
                "chat", f"spells {encoder.vision.token} outside its images, or the tokenizer lacks it"
            )
        prompt.pictures = _placed(prompt, token, [picture for nth in order for picture in tiles[nth]])
    return prompt


def _placed(ids: list[int], token: int, pictures: Sequence[Picture]) -> tuple[tuple[int, Picture], ...]:
    placed, end = [], 0
    for picture in pictures:
        placed.append((start := ids.index(token, end), picture))
        end = start + picture.tokens
    return tuple(placed)


def decode(field: str, data: bytes) -> Image.Image:
    """In RGB, as a viewer shows it: upright, and on white. Of an animation, it is the first frame."""
    too_large = invalid(field, f"has over {limits.IMAGE_PIXELS} pixels: scale it down")
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)  # It reads only the header.
        if image.width * image.height > limits.IMAGE_PIXELS:
            raise too_large
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # Converting 16 bits would clip them.
            image = image.convert("I").point(lambda value: value * (1 / 257)).convert("L")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
    except Image.DecompressionBombError:
        raise too_large from None
    except CallError:
        raise
    except Exception:  # Each format's reader raises its own kinds.
        raise invalid(field, "is not a whole PNG, JPEG, WebP or GIF file") from None
    if min(image.size) >= max(_LEAST_SIDE, max(image.size) / _THINNEST):
        return image
    longest = min(max(image.size), _THINNEST * 256)  # or widening it would pass the limit
    width, height = (max(min(side, longest), -(-longest // _THINNEST), _LEAST_SIDE) for side in image.size)
    return image.resize((width, height))
