"""The examples in the README and docs/, for tests to run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    """Each fenced block's page and text."""
    fence = re.compile(rf"^```{language}\n(.*?)^```$", re.MULTILINE | re.DOTALL)
    return [(page.stem, text) for page in PAGES for text in fence.findall(page.read_text())]


def commands():
    """Each shell command's page and text, on one line."""
    lines = [(page, line) for page, text in blocks("sh") for line in text.replace("\\\n", "").splitlines()]
    return [(page, line) for page, line in lines if line and not line.startswith("#")]


def each(examples, pattern):
    """Runs a test on every example that matches, as `example`."""
    found = [pytest.param(text, id=page) for page, text in examples if re.search(pattern, text)]
    assert found, pattern
    return pytest.mark.parametrize("example", found)


def aimed_at(server, example):
    example = re.sub(r"(127\.0\.0\.1|proxy):50051", server.target, example)
    return example.replace("127.0.0.1:8000", server.http)
