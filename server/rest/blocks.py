"""Reads a call's deltas as blocks that start, grow and end, which is how Responses and Messages see them."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from ..generation.call import Call
from ..generation.delta import Finish, TokenLogprob
from ..text.conversation import ToolCall


class Step(Enum):
    START = auto()
    GROW = auto()  # by the last of its pieces
    END = auto()


@dataclass
class Block:
    kind: Literal["reasoning", "text"]
    pieces: list[str] = field(default_factory=list)


class Blocks:
    """Iterate over it for the thought and the text. Afterwards, it has the calls and the finish.

    Calls come last, so that a stream has the same blocks as a whole answer, however it was cut into deltas.
    """

    finish: Finish | None = None

    def __init__(self, call: Call) -> None:
        self.tool_calls: list[ToolCall] = []
        self.logprobs: list[TokenLogprob] = []  # of every token so far
        self._call = call

    async def __aiter__(self) -> AsyncIterator[tuple[Step, Block]]:
        block = None
        async for delta in self._call:
            self.tool_calls += delta.tool_calls
            self.logprobs += delta.logprobs
            for new, piece in ((Block("reasoning"), delta.reasoning), (Block("text"), delta.text)):
                if not piece:
                    continue
                if block is None or block.kind != new.kind:
                    if block is not None:
                        yield Step.END, block
                    yield Step.START, (block := new)
                block.pieces.append(piece)
                yield Step.GROW, block
            self.finish = delta.finish  # Only the last block's end comes after it.
        if block is not None:
            yield Step.END, block
