"""The schemas that zod writes."""

import json
from pathlib import Path

import pytest

from tests.interop.programs import run
from tests.text.test_loosening import verdict

pytestmark = pytest.mark.interop


def test_an_answer_passes_where_zod_takes_it():
    cases = json.loads(run("node", Path(__file__).with_name("zod_schemas.mjs")))
    assert len(cases) > 50
    assert [name for name, schema, good, _ in cases if verdict(schema, good) != "passed"] == []
    assert [name for name, schema, _, bad in cases if verdict(schema, bad) == "passed"] == []
