"""The input file: its checks, and which of its requests still need an answer."""

import hashlib
import json
import re
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._errors import CommandError

ID_PREFIX = "batch_req_"

_ROUTE = re.compile(r"(/[\w-]+)+", re.ASCII)  # only a path, so that no line can send the key to another host
_PROBLEMS_SHOWN = 10


@dataclass(frozen=True)
class Request:
    id: str  # a digest of the other three, by which a result shows what it answers
    custom_id: str
    route: str
    body: bytes


class Requests:
    """They wait in a temporary database, so memory does not grow with the file, and the file is read once."""

    def __init__(self) -> None:
        self.total = 0
        self.models: set[str] = set()  # the first few that requests name. "" is for those that name none.
        self._database = sqlite3.connect("")  # SQLite's name for a private file that it has already unlinked
        self._database.execute(
            "CREATE TABLE requests"
            " (line INTEGER PRIMARY KEY, answered DEFAULT 0, id UNIQUE, custom_id UNIQUE, route, body)"
        )

    def close(self) -> None:
        self._database.close()

    def read(self, path: Path) -> None:
        """Raises unless every line is a request."""
        problems = []
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line := line.removeprefix("\ufeff").strip():  # Joined files have a mark for each part.
                        self._add(number, line)
                except ValueError as error:
                    problems.append(f"{path}, line {number}: {error}")
                    if len(problems) == _PROBLEMS_SHOWN or not self.total:  # or it is another kind of file
                        break
        if problems:
            raise CommandError("\n".join([*problems, "Nothing was sent."]))
        if not self.total:
            raise CommandError(f"{path} has no requests")

    def mark_answered(self, id: str) -> bool:
        """False, if there is no such request or it was marked before."""
        update = "UPDATE requests SET answered = 1 WHERE id = ? AND NOT answered"
        return self._database.execute(update, [id]).rowcount == 1

    def has(self, id: str) -> bool:
        return self._database.execute("SELECT 1 FROM requests WHERE id = ?", [id]).fetchone() is not None

    def unanswered(self) -> Iterator[Request]:
        select = "SELECT id, custom_id, route, body FROM requests WHERE NOT answered ORDER BY line"
        return (Request(*row) for row in self._database.execute(select))

    def _add(self, number: int, line: str) -> None:
        custom_id, route, body = _parse(line)
        # Stored results depend on this recipe. Keys keep their order, which decides a schema's answer.
        digest = hashlib.sha256(json.dumps([custom_id, route, body]).encode()).hexdigest()
        row = number, ID_PREFIX + digest[:32], custom_id, route, json.dumps(body, allow_nan=False).encode()
        try:
            self._database.execute("INSERT INTO requests VALUES (?, 0, ?, ?, ?, ?)", row)
        except sqlite3.IntegrityError:
            select = "SELECT line FROM requests WHERE custom_id = ?"
            (first,) = self._database.execute(select, [custom_id]).fetchone()
            raise ValueError(
                f"custom_id {custom_id!r:.80} is also on line {first}: make each unique"
            ) from None
        self.total += 1
        if len(self.models) < 100:
            self.models.add(str(body.get("model") or ""))


def _parse(line: str) -> tuple[str, str, dict[str, Any]]:
    if re.search("[\0\udc80-\udcff]", line):
        raise ValueError("it is not UTF-8: save the file in that encoding")
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        problem = f"it is not JSON ({error.msg}: column {error.colno})"
        raise ValueError(f"{problem}: write one whole object on each line") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object: write one request on each line, with no list around them")
    custom_id, route, body = map(fields.get, ("custom_id", "url", "body"))
    if not isinstance(custom_id, str) or not custom_id:
        raise ValueError("it needs a custom_id, which is a string that is not empty")
    if str(fields.get("method") or "POST").upper() != "POST":
        raise ValueError("its method must be POST")
    if not isinstance(route, str) or not _ROUTE.fullmatch(route):
        raise ValueError("it needs a url, which is a route such as /v1/chat/completions")
    if not isinstance(body, dict):
        raise ValueError("it needs a body, which is a JSON object")
    if body.get("stream"):
        raise ValueError("its body has stream, but a batch stores whole answers: remove it")
    return custom_id, route, body
