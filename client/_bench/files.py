"""Requests from a user's file: JSON Lines, or ShareGPT conversations."""

import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from slotline.v1.inference_pb2 import GenerateRequest, Tokens

from .._errors import CommandError
from .._messages import generate_request

Tokenize = Callable[[str, bool], Sequence[int]]  # (text, whether to add special tokens) -> ids

_INPUTS = {
    "prompt": (str, "a string"),
    "token_ids": (int, "a list of token ids"),
    "messages": (dict, 'a list of {"role": ..., "content": ...}'),
}
_PEOPLE = ("human", "user")
_NOT_SPACE = re.compile(r"\S")


def read_requests(
    path: Path, tokenize: Tokenize, context_length: int, limit: int | None, max_new_tokens: int | None
) -> list[GenerateRequest]:
    """Returns the file's first `limit` requests. `max_new_tokens` replaces the lengths that it gives."""
    requests: list[GenerateRequest] = []
    skipped = 0
    for place, record in _records(path):
        try:
            if not isinstance(record, dict):
                raise ValueError("expected a JSON object")
            if "conversations" not in record:
                requests.append(_request(record, max_new_tokens))
            elif request := _first_exchange(
                record["conversations"], tokenize, context_length, max_new_tokens
            ):
                requests.append(request)
            else:
                skipped += 1
        except (TypeError, ValueError) as error:
            raise CommandError(f"{path}, {place}: {error}") from None
        if len(requests) == limit:
            break
    reason = f'{skipped:,} conversations with no "human" turn and answer that fit {context_length:,} tokens'
    if not requests:
        raise CommandError(f"{path} holds {f'only {reason}' if skipped else 'no requests'}")
    if skipped:
        print(f"{path}: skipped {reason}", file=sys.stderr)
    return requests


def _records(path: Path) -> Iterator[tuple[str, object]]:
    """Yields each JSON value, or each entry of an array, with its place. Line breaks may fall anywhere."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CommandError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None

    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            began = f", in the value that starts on line {line}" if error.lineno != line else ""
            raise CommandError(f"{path}, line {error.lineno}: not JSON: {error.msg}{began}") from None
        if isinstance(value, list):
            yield from ((f"entry {n} of the array on line {line}", entry) for n, entry in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _request(record: dict[str, Any], max_new_tokens: int | None) -> GenerateRequest:
    keys = [key for key in _INPUTS if record.get(key) is not None]
    if len(keys) != 1:
        raise ValueError('expected exactly one of "prompt", "token_ids", "messages" and "conversations"')
    value, (item_type, wanted) = record[keys[0]], _INPUTS[keys[0]]
    items = [value] if item_type is str else value
    if not value or not isinstance(items, list) or any(type(item) is not item_type for item in items):
        raise ValueError(f'"{keys[0]}" must be {wanted}, and not empty')

    length = max_new_tokens or record.get("max_new_tokens")
    if length is None:
        raise ValueError('no "max_new_tokens": add it, or pass --max-new-tokens')
    if type(length) not in (int, float) or length < 1 or length % 1:  # data frames save 16 as 16.0
        raise ValueError(f'"max_new_tokens" must be a whole number from 1 up, not {json.dumps(length)}')
    schema = record.get("json_schema")
    if not isinstance(schema, dict | str | None):
        raise ValueError('"json_schema" must be an object')
    options = {"max_new_tokens": int(length), "json_schema": schema, "model": record.get("model")}
    return generate_request(value, options)


def _first_exchange(
    turns: Any, tokenize: Tokenize, context_length: int, max_new_tokens: int | None
) -> GenerateRequest | None:
    """The first question that has an answer is the prompt, and the answer gives the length."""
    if not isinstance(turns, list) or not all(
        isinstance(t, dict) and {"from", "value"} <= set(t) for t in turns
    ):
        raise ValueError('"conversations" must be a list of {"from": ..., "value": ...}')
    for asked, answered in pairwise(turns):
        question, answer = asked["value"], answered["value"]
        asker, answerer = (str(turn["from"]).strip().lower() for turn in (asked, answered))
        if asker in _PEOPLE and answerer not in (*_PEOPLE, "system") and question and answer:
            prompt = tokenize(_whole_characters(question), True)
            length = max_new_tokens or len(tokenize(_whole_characters(answer), False))
            if prompt and length and len(prompt) + length <= context_length:
                return GenerateRequest(tokens=Tokens(ids=prompt), max_new_tokens=length)
            break
    return None


def _whole_characters(text: object) -> str:
    """Scraped conversations hold halves of surrogate pairs, which protobuf cannot carry."""
    if not isinstance(text, str):
        raise ValueError('a turn\'s "value" must be a string')
    return text.encode(errors="replace").decode()
