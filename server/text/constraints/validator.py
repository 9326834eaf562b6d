"""Checks a finished answer against its exact schema, and finds the place for which a schema is refused.

A pattern can take for ever, so these are jobs for the process that tries grammars.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import llguidance

from ...errors import CallError, quote
from ..schema_branches import resolve
from . import schemas, subschemas
from .matcher import Matcher

if TYPE_CHECKING:
    import jsonschema_rs

# They mean nothing to validation, and are often written in ways that the specification forbids.
_IGNORED = ("$schema", "$comment", "title", "description", "examples", "deprecated", "readOnly", "writeOnly")


def fault_in_answer(_: llguidance.LLTokenizer, schema: str, answer: str) -> str:
    """Empty, if the answer fits."""
    try:
        error = next(_compile(schema).iter_errors(json.loads(answer)), None)
    except (ValueError, RecursionError):
        return "cannot be read to be validated"
    if error is None:
        return ""
    # A union fails with each of its branches. The one that got furthest says most.
    cause = max(_causes(error), key=lambda cause: (len(cause.instance_path), cause.kind.name != "type"))
    keyword, *_rest = cause.schema_path[-1:] or ["false"]
    value = f"the value at {_pointer(cause.instance_path)}"
    return f"fails {quote(str(keyword))}, at {_pointer(cause.schema_path)} in the schema, with {value}"


def first_fault(
    index: llguidance.LLTokenizer, find: Callable[..., str], schemas: dict[str, str]
) -> tuple[str, ...]:
    """The field of the first schema in which it finds one, and that fault. Empty, if there is none."""
    return next(((field, fault) for field, text in schemas.items() if (fault := find(index, text))), ())


def fault_in_schema(_: llguidance.LLTokenizer, schema: str) -> str:
    """Empty, if answers can be validated against it."""
    try:
        _compile(schema)
    except ValueError as error:
        place = _pointer(getattr(error, "instance_path", ()))
        return f"cannot be enforced: {quote(getattr(error, 'message', str(error)), limit=200)}, at {place}"
    return ""


def fault_in_grammar(index: llguidance.LLTokenizer, schema: str) -> str:
    """Why llguidance refuses a loose schema, and the innermost part that it refuses by itself, if it does."""
    if not (problem := _refusal(index, schema)):
        return ""
    root = json.loads(schema)
    parts = list(subschemas.parts(root))
    # Taken out of the schema, a part could not follow its references.
    references = [(part, part.node.pop("$ref")) for part in parts if "$ref" in part.node]
    for part, reference in references:
        if resolve(root, reference) is None and ("does not exist" in problem or "fetch" in problem):
            return f"{problem}, at {_pointer([*part.path, '$ref'])}"
    suspects: list[tuple[str, list[str | int]]] = []  # inner parts before outer ones
    path: list[str | int] = []
    for part in reversed(parts):
        if own := _refusal(index, json.dumps(part.node)):
            suspects.append((own, part.path))
        if own == problem:  # It may only pass on the fault of a part inside it.
            path = part.path
            break
    own, path = next((found for found in suspects if found[1][: len(path)] == path), (problem, path))
    return f"{own}, at {_pointer(path)}"


def _refusal(index: llguidance.LLTokenizer, schema: str) -> str:
    top = {"lark_grammar": '%llguidance {"no_forcing": true}\nstart: @part'}
    try:
        Matcher(index, json.dumps({"grammars": [top, *schemas.grammars("part", json.loads(schema), "")]}), "")
    except CallError as error:
        return str(error)
    return ""


def _compile(text: str) -> "jsonschema_rs.Validator":
    import jsonschema_rs  # Only the child needs it.

    schema = json.loads(text)
    nodes = list(subschemas.nodes(schema))
    for node in nodes:
        for keyword in _IGNORED:
            node.pop(keyword, None)
    # The drafts mean the same, except that the last gave tuples another keyword.
    older = any(isinstance(node.get("items"), list) or "$recursiveRef" in node for node in nodes)
    draft = jsonschema_rs.Draft201909Validator if older else jsonschema_rs.Draft202012Validator
    return draft(schema, validate_formats=True, offline=True)


def _causes(error: "jsonschema_rs.ValidationError") -> Iterator["jsonschema_rs.ValidationError"]:
    if error.kind.name not in ("anyOf", "oneOf") or not all(branches := getattr(error.kind, "context", [[]])):
        yield error
        return
    for branch in branches:
        # A branch with another tag was never meant.
        if not any(inner.kind.name == "const" for inner in branch):
            yield from _causes(branch[0])
    if all(any(inner.kind.name == "const" for inner in branch) for branch in branches):
        yield error


def _pointer(path: Iterable[Any]) -> str:
    steps = (str(step).replace("~", "~0").replace("/", "~1") for step in path)
    return quote("/".join(["#", *steps]), limit=200)
