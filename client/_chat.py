"""`slotline chat`: a conversation with a person at a terminal, or with the lines of a pipe."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Unpack

import grpc
from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from slotline.v1.inference_pb2 import GenerateResponse

from ._clients import Client, Stream
from ._errors import describe
from ._flags import Common
from ._messages import GenerateOptions
from ._terminal import print_json, print_pieces


def converse(
    client: Client,
    common: Common,
    system: str | None,
    images: list[bytes],
    **options: Unpack[GenerateOptions],
) -> None:
    """Answers each message on standard input, until it ends."""
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    attended = sys.stdin.isatty()
    for text in filter(str.strip, _typed() if attended else _piped()):
        turn = [*messages, {"role": "user", "content": text}]
        if images and len(messages) == bool(system):
            parts = [*({"image": {"data": data}} for data in images), {"text": text}]
            turn[-1] = {"role": "user", "parts": parts}
        answer = GenerateResponse()
        try:
            with (
                client.stream(turn, timeout=common.timeout, **options) as stream,
                _ctrl_c_cancels(stream) if attended else nullcontext(),
            ):
                print_pieces(stream, answer, quiet=common.json)
        except KeyboardInterrupt:  # before the call was queued
            if not attended:
                raise
        except grpc.RpcError as error:
            if not attended:
                raise
            if error.code() is not grpc.StatusCode.CANCELLED:
                print(f"error: {describe(error, common.target)}", file=sys.stderr)  # the person may try again
                continue
        if common.json:
            print_json(answer)
        if answer.text:
            messages = [*turn, {"role": "assistant", "content": answer.text, "reasoning": answer.reasoning}]


@contextmanager
def _ctrl_c_cancels(stream: Stream) -> Iterator[None]:
    """A KeyboardInterrupt inside grpc can leave one of its locks held, and the next call would hang."""
    previous = signal.signal(signal.SIGINT, lambda *_: stream.cancel())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _piped() -> Iterator[str]:
    for line in sys.stdin:
        yield line.removeprefix("\ufeff").rstrip("\r\n")


def _typed() -> Iterator[str]:
    """A paste is one message, however many lines it has. The history is never written to a file."""
    keys = KeyBindings()
    keys.add("enter")(lambda event: event.current_buffer.validate_and_handle())
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    session = PromptSession[str](
        ">>> ",
        multiline=True,
        prompt_continuation="... ",
        key_bindings=keys,
        output=create_output(sys.stdout if sys.stdout.isatty() else sys.stderr),
    )
    print("Alt-Enter adds a line. Ctrl-C stops an answer. Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            text = session.prompt()
        except EOFError:
            return
        except KeyboardInterrupt:  # pressed just after an answer ended, it must not lose the conversation
            print("Ctrl-D leaves.", file=sys.stderr)
        else:
            yield text
