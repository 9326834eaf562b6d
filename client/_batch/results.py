"""The output file, which is also the only record of progress. docs/batch.md gives its format."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from .._errors import CommandError
from .requests import ID_PREFIX, Request, Requests


class Results:
    """Lines are only appended, so a kill can damage only the last, which the next run removes."""

    def __init__(self, file: BinaryIO) -> None:
        self.count = 0
        self.failed = 0
        self._file = file

    def add(self, request: Request, outcome: dict[str, Any]) -> None:
        """`outcome` has the keys `response` and `error`."""
        result = {"id": request.id, "custom_id": request.custom_id, **outcome}
        self._file.write(json.dumps(result).encode() + b"\n")  # ASCII, so every reader finds the same lines
        self._file.flush()
        self._tally(result)

    def resume(self, requests: Requests) -> None:
        """Marks the requests that have a line. It changes nothing until every line has proved to be ours."""
        self._file.seek(0)
        line = b"\n"
        for number, line in enumerate(self._file, 1):
            if not line.strip():
                continue
            if (result := _parse(line)) is None:
                if not line.endswith(b"\n") and _is_cut_short(line, requests):
                    self._file.truncate(self._file.tell() - len(line))
                    return
                raise self._refusal(number, "is not a result of `slotline batch`: choose another --output")
            if not requests.mark_answered(result["id"]):
                changed = "answers a request that the input does not have, or that has changed since"
                problem = "repeats an earlier line" if requests.has(result["id"]) else changed
                raise self._refusal(number, f"{problem}: delete the line, or choose another --output")
            self._tally(result)
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    def _tally(self, result: dict[str, Any]) -> None:
        self.count += 1
        self.failed += (result["response"] or {}).get("status_code") != 200

    def _refusal(self, number: int, problem: str) -> CommandError:
        return CommandError(f"line {number} of {self._file.name} {problem}. The file is unchanged.")


@contextmanager
def open_results(path: Path, requests: Requests) -> Iterator[Results]:
    if path.exists() and not path.is_file():
        raise CommandError(f"--output {path} must be a regular file, since a rerun reads it")
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CommandError(f"another `slotline batch` is writing {path}") from None
        results = Results(file)
        results.resume(requests)
        yield results
        file.flush()
        os.fsync(file.fileno())


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        result: dict[str, Any] = json.loads(line)
    except (ValueError, RecursionError):
        return None
    match result:
        case {"id": str(id), "response": dict() | None} if id.isascii() and id.startswith(ID_PREFIX):
            return result
    return None


def _is_cut_short(line: bytes, requests: Requests) -> bool:
    """Whether `add` would have begun so, for a request that has no line yet."""
    starts = (b'{"id": "%b"' % request.id.encode() for request in requests.unanswered())
    return any(line.startswith(start) or start.startswith(line) for start in starts)
