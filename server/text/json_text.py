"""JSON as text: reading the schemas and arguments that callers send, and spacing what a model writes."""

import json
from typing import Any, NoReturn

from ..errors import invalid

# Enough for deep indentation. Without a bound, a model that is kept from what it wants can stall for ever.
SPACE = r"[ \t\r\n]{1,40}"
# Opens a Lark grammar that allows it between tokens. By default it could repeat.
SPACED_LARK = f'%llguidance {{"ignore_once": true}}\n%ignore /{SPACE}/\n'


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
