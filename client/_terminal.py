"""Answers and conversations on a terminal."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Unpack

import grpc
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message
from slotline.v1.inference_pb2 import GenerateResponse, LiveRequest

from ._clients import Client
from ._errors import describe
from ._flags import Common
from ._messages import GenerateOptions


def print_json(message: Message) -> None:
    print(MessageToJson(message, preserving_proto_field_name=True, indent=None), flush=True)


def print_requests(requests: Iterable[LiveRequest]) -> None:
    """The id comes last, since it may be long or have spaces."""
    line = "{:<7}  {:>8}  {:>8}  {:>9}  {:>8}  {}".format
    print(line("STATE", "PRIORITY", "PROMPT", "GENERATED", "AGE", "ID"))
    for each in requests:
        state, age = "running" if each.running else "waiting", f"{each.age.ToMilliseconds() / 1000:.1f}s"
        tokens = each.usage.prompt_tokens, each.usage.generated_tokens
        print(line(state, each.priority, *tokens, age, each.request_id))


def print_pieces(pieces: Iterator[GenerateResponse], whole: GenerateResponse, *, quiet: bool = False) -> None:
    """Prints text as it comes, and the thought on standard error, so that a pipe gets only the answer.

    `whole` gathers the pieces, so that an interrupted caller still has them.
    """
    in_thought = False
    try:
        for piece in pieces:
            text, reasoning = whole.text + piece.text, whole.reasoning + piece.reasoning
            whole.MergeFrom(piece)
            whole.text, whole.reasoning = text, reasoning
            if not quiet:
                ends_thought = piece.text and (in_thought or piece.reasoning)
                print(piece.reasoning, end="\n\n" if ends_thought else "", file=sys.stderr, flush=True)
                print(piece.text, end="", flush=True)
                in_thought = (in_thought or bool(piece.reasoning)) and not piece.text
    finally:
        if in_thought:
            print(file=sys.stderr)
        if whole.text and not quiet:
            print(flush=True)


def converse(client: Client, common: Common, system: str | None, **options: Unpack[GenerateOptions]) -> None:
    """Answers each line of standard input, until it ends."""
    messages = [{"role": "system", "content": system}] if system else []
    for line in _lines():
        turn = [*messages, {"role": "user", "content": line}]
        answer = GenerateResponse()
        try:
            with client.stream(turn, timeout=common.timeout, **options) as stream:
                print_pieces(stream, answer, quiet=common.json)
        except KeyboardInterrupt:  # leaving the block has cancelled the call
            if not sys.stdin.isatty():
                raise
        except grpc.RpcError as error:
            if not sys.stdin.isatty():
                raise
            print(f"error: {describe(error, common.target)}", file=sys.stderr)  # the person may try again
            continue
        if common.json:
            print_json(answer)
        if answer.text:
            messages = [*turn, {"role": "assistant", "content": answer.text, "reasoning": answer.reasoning}]


def _lines() -> Iterator[str]:
    prompt = ""
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives input() editing and history)
        print("Ctrl-C stops an answer. Ctrl-D leaves.", file=sys.stderr)
        prompt = ">>> " if sys.stdout.isatty() else ""
    while True:
        try:
            line = input(prompt)
        except EOFError:
            print(end="\n" if prompt else "")
            return
        except KeyboardInterrupt:  # pressed just after an answer ended, it must not lose the conversation
            if not sys.stdin.isatty():
                raise
            print("\nCtrl-D leaves.", file=sys.stderr)
            continue
        if line.strip():
            yield line
