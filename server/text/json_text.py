"""Reads the JSON that callers send as text: schemas, and the arguments of earlier tool calls."""

import json
from typing import Any, NoReturn

from ..errors import invalid


def read_object(field: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text.removeprefix("\ufeff"), parse_constant=refuse_constant)
        json.dumps(value, ensure_ascii=False).encode()  # An escape can spell half a surrogate pair.
    except RecursionError:
        raise invalid(field, "is nested too deeply") from None
    except UnicodeError:
        raise invalid(field, "has an escape that is not a Unicode character") from None
    except ValueError as error:
        raise invalid(field, f"is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise invalid(field, "must be a JSON object")
    return value


def refuse_constant(name: str) -> NoReturn:
    """Python's decoder takes NaN and Infinity, which other JSON readers do not."""
    raise ValueError(f"{name} is not a JSON number")
