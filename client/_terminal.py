"""Answers and live requests on a terminal."""

import sys
from collections.abc import Iterable, Iterator

import typer
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message
from slotline.v1.inference_pb2 import GenerateResponse, LiveRequest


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
    """Prints text as it comes, and the thought dimly on standard error, so that a pipe gets only the answer.

    `whole` gathers the pieces, so that an interrupted caller still has them.
    """
    in_thought = False
    try:
        for piece in pieces:
            text, reasoning = whole.text + piece.text, whole.reasoning + piece.reasoning
            whole.MergeFrom(piece)
            whole.text, whole.reasoning = text, reasoning
            if piece.reasoning and not quiet:
                typer.secho(piece.reasoning, dim=True, nl=False, err=True)
                in_thought = True
            if piece.text and not quiet:
                print(end="\n\n" if in_thought else "", file=sys.stderr, flush=True)
                print(piece.text, end="", flush=True)
                in_thought = False
    finally:
        if in_thought:
            print(file=sys.stderr)
        if whole.text and not quiet:
            print(flush=True)
