"""Counts the right values that a model extracts from made-up documents: `make bench-extraction`.

A constraint should cost no accuracy. The same greedy requests go to a real server with no constraint, with
`json_object` and with a schema, and the exit status is 1 if either scores more than 3% below the first.
The other ways show the schema elsewhere than the server does, or not at all.
"""

import argparse
import json
import random
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import httpx

from tests.serving import ServerProcess, serve_process

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOLERANCE = 0.03
_MAX_TOKENS = 96  # over twice what a right answer takes
_PATIENCE = 3600

_FIRST = ["Amara", "Jonas", "Priya", "Mateo", "Ingrid", "Kenji", "Leila", "Oskar", "Noor", "Tessa"]
_LAST = ["Okafor", "Lindqvist", "Raman", "Duarte", "Novak", "Sato", "Haddad", "Brennan"]
_CITIES = ["Oslo", "Lisbon", "Nairobi", "Osaka", "Quito", "Tallinn", "Perth", "Calgary"]
_FIRMS = ["Birch Tools", "Kestrel Paper", "Alder Freight", "Juniper Labs", "Harbor Glass", "Quartz Foods"]
_NOTES = [
    "{name} ({email}) wrote from {city}, where it is {temperature} degrees.",
    "It was {temperature} degrees in {city} when {name} called. Reply to {email}.",
]
_INVOICES = [
    "Invoice {number} from {vendor} to {customer}: {quantity} boxes, total {amount} EUR.",
    "{customer} owes {vendor} {amount} EUR for {quantity} crates. See invoice {number}.",
]
_FIELDS = {
    "name": ("string", "The person's full name"),
    "city": ("string", "Where they are"),
    "temperature": ("integer", "In degrees"),
    "email": ("string", "Their address"),
    "number": ("string", "The invoice's number"),
    "vendor": ("string", "The firm that is paid"),
    "customer": ("string", "The person who pays"),
    "quantity": ("integer", "How many items"),
    "amount": ("number", "The total to pay"),
}


@dataclass
class Document:
    text: str
    values: dict[str, Any]

    @property
    def schema(self) -> dict[str, Any]:
        fields = {key: {"description": _FIELDS[key][1], "type": _FIELDS[key][0]} for key in self.values}
        return {"properties": fields, "required": list(fields), "type": "object"}

    def prompt(self, names_keys: bool) -> str:
        task = f"Extract JSON with the keys {', '.join(self.values)}" if names_keys else "Extract the details"
        return f"Text: {self.text}\n\n{task}."

    def score(self, answer: str) -> int:
        """To be fair to the free answer, this forgives prose, a wrapping object and a quoted number."""
        try:
            found, _ = json.JSONDecoder().raw_decode(answer, answer.index("{"))
        except ValueError:
            return 0
        while len(found) == 1 and isinstance(inner := next(iter(found.values())), dict):
            found = inner
        return sum(_is_right(found.get(key), value) for key, value in self.values.items())


def _is_right(found: Any, value: Any) -> bool:
    try:
        return bool(found == value if isinstance(value, str) else float(found) == value)
    except (TypeError, ValueError):
        return False


def documents(count: int, seed: int) -> Iterator[Document]:
    chance = random.Random(seed)
    for index in range(count):
        first, last = chance.choice(_FIRST), chance.choice(_LAST)
        values: dict[str, Any]
        if index % 2:
            values = {
                "number": f"INV-{chance.randrange(1000, 10_000)}",
                "vendor": chance.choice(_FIRMS),
                "customer": f"{first} {last}",
                "quantity": chance.randrange(2, 60),
                "amount": chance.randrange(1000, 100_000) / 100,
            }
        else:
            values = {
                "name": f"{first} {last}",
                "city": chance.choice(_CITIES),
                "temperature": chance.randrange(-15, 40),
                "email": f"{first.lower()}@example.com",
            }
        yield Document(chance.choice(_INVOICES if index % 2 else _NOTES).format(**values), values)


def _over_http(server: ServerProcess, prompt: str, response_format: dict[str, Any]) -> str:
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "response_format": response_format,
        "temperature": 0,
        "max_tokens": _MAX_TOKENS,
    }
    url = f"http://{server.http}/v1/chat/completions"
    response = httpx.post(url, json=body, timeout=_PATIENCE, trust_env=False).raise_for_status()
    return str(response.json()["choices"][0]["message"]["content"])


def _masked(server: ServerProcess, prompt: str, schema: dict[str, Any], **turns: str) -> str:
    """gRPC's constraint shows the model nothing, so `turns` decides what it sees."""
    shown = f"Answer in JSON that fits this schema:\n{json.dumps(schema)}"
    messages = [{"role": r, "content": text.format(prompt=prompt, schema=shown)} for r, text in turns.items()]
    return server.generate(
        timeout=_PATIENCE,
        chat={"messages": messages},
        constraint={"json_schema": json.dumps(schema)},
        sampling={"temperature": 0},
        max_new_tokens=_MAX_TOKENS,
    ).text


WAYS: dict[str, Callable[[ServerProcess, str, dict[str, Any]], str]] = {
    "free": lambda server, prompt, _: _over_http(server, prompt, {"type": "text"}),
    "json_object": lambda server, prompt, _: _over_http(server, prompt, {"type": "json_object"}),
    "json_schema": lambda server, prompt, schema: _over_http(
        server, prompt, {"type": "json_schema", "json_schema": {"name": "details", "schema": schema}}
    ),
    "not-shown": partial(_masked, user="{prompt}"),
    "in-system": partial(_masked, system="{schema}", user="{prompt}"),
    "before-text": partial(_masked, user="{schema}\n\n{prompt}"),
    "after-text": partial(_masked, user="{prompt}\n\n{schema}"),
}


def measure(server: ServerProcess, way: str, batch: list[Document], names_keys: bool, verbose: bool) -> int:
    def score(document: Document) -> int:
        answer = WAYS[way](server, document.prompt(names_keys), document.schema)
        right = document.score(answer)
        if verbose and right < len(document.values):
            print(f"{way}: {document.text}\n  {answer!r}", file=sys.stderr)
        return right

    with ThreadPoolExecutor(len(batch)) as callers:
        return sum(callers.map(score, batch))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", metavar="WAY", help=f"of {', '.join(WAYS)}; default: the first 3")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--documents", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-keys", action="store_true", help="the prompt does not name the keys")
    parser.add_argument("--verbose", action="store_true", help="print each answer that has a wrong value")
    options = parser.parse_args()
    ways = options.ways or list(WAYS)[:3]
    if unknown := set(ways) - set(WAYS):
        parser.error(f"no such way: {', '.join(unknown)}")

    batch, right = list(documents(options.documents, options.seed)), {}
    print(f"| Way | Right values of {sum(len(document.values) for document in batch)} |\n|---|---|")
    with serve_process(options.model, "--dtype", "float32", "--http", "127.0.0.1:0") as server:
        for way in ways:
            right[way] = measure(server, way, batch, not options.no_keys, options.verbose)
            print(f"| {way} | {right[way]} |", flush=True)
    floor = (1 - TOLERANCE) * right.get("free", 0)
    if worse := [way for way in ("json_object", "json_schema") if right.get(way, floor) < floor]:
        sys.exit(f"More than {TOLERANCE:.0%} below the free answer: {', '.join(worse)}")


if __name__ == "__main__":
    main()
