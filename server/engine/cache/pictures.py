"""What pictures mean for the prefix cache, and for where a chunk may end."""

import hashlib
from array import array

import numpy as np

from ...models.memory import Picture
from .allocation import Allocation


def picture_keys(picture: Picture) -> "array[int]":
    """They stand for its tokens in the prefix tree. No id is negative, and -1 means a token in flight."""
    words = np.frombuffer(hashlib.shake_256(picture.digest).digest(4 * picture.tokens), np.uint32)
    return array("i", np.minimum((words | 1 << 31).view(np.int32), -2).tobytes())


def after_picture(request: Allocation, depth: int) -> int:
    """The depth itself, or the end of the picture that it would cut."""
    ends = (start + picture.tokens for start, picture in request.pictures if start < depth)
    return max(depth, *ends, 0)


class PictureChunks:
    """An encoder is slow, so a step begins few pictures, and other streams go on between them."""

    def __init__(self, step_tokens: int, whole: bool) -> None:
        """If `whole`, a picture's tokens attend to each other, and must all be in one chunk."""
        self._most = step_tokens // 8
        self._whole = whole
        self._begun = 0  # tokens of the pictures that this plan begins

    def begin_step(self) -> None:
        self._begun = 0

    def least_chunk(self, request: Allocation) -> int:
        return max((picture.tokens for _, picture in request.pictures), default=0) if self._whole else 0

    def take(self, request: Allocation, tokens: int) -> int:
        """How many of its next so many tokens this step may compute."""
        first, end = request.computed, request.computed + tokens
        for start, picture in request.pictures:
            if start < end and start + picture.tokens > first:
                too_many = start >= first and self._begun and self._begun + picture.tokens > self._most
                if too_many or (self._whole and start + picture.tokens > end):
                    return max(0, start - first)
                self._begun += picture.tokens * (start >= first)
        return tokens
