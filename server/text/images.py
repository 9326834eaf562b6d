"""Carries a chat's images through its template, which takes them as parts of a message's content.

Repairs may reorder a history, so each image's mark gets its number first.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, groupby
from typing import Any

from .conversation import IMAGE_MARK, Message
from .probes import Turn

_NUMBERED = re.compile(rf"{IMAGE_MARK}(\d{{4}})")
_BELOW = "(The image is in the next message.)"


def numbered(messages: Sequence[Message]) -> list[Message]:
    numbers = count()
    return [
        replace(
            message, content=re.sub(IMAGE_MARK, lambda _: f"{IMAGE_MARK}{next(numbers):04}", message.content)
        )
        for message in messages
    ]


def in_parts(turns: Sequence[Turn], always: bool) -> tuple[list[Turn], list[int]]:
    """Also returns the images' numbers, in order. Some templates `always` want parts."""
    order: list[int] = []

    def parts(content: str) -> list[dict[str, Any]]:
        pieces = _NUMBERED.split(content)
        order.extend(map(int, pieces[1::2]))
        found = [
            {"type": "image"} if at % 2 else {"type": "text", "text": text}
            for at, text in enumerate(pieces)
            if text
        ]
        return found or [{"type": "text", "text": ""}]

    return [
        turn | {"content": parts(turn["content"])} if always or IMAGE_MARK in turn["content"] else turn
        for turn in turns
    ], order


def out_of_results(messages: Sequence[Message]) -> list[Message]:
    """For a template that shows no image in a tool's result: a user's message after the results has them."""
    moved: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message.role in ("tool", "function")):
        run = list(group)
        marks = [mark[0] for message in run if are_results for mark in _NUMBERED.finditer(message.content)]
        moved += (
            [replace(message, content=_NUMBERED.sub(_BELOW, message.content)) for message in run]
            if marks
            else run
        )
        if marks:
            moved.append(Message("user", "".join(marks)))
    return moved
