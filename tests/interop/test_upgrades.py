"""Clients that ask to upgrade a plain connection to HTTP/2."""

import json
from pathlib import Path

import pytest

from tests.interop.programs import run

pytestmark = pytest.mark.interop

BODY = {"prompt": "The sky is", "max_tokens": 5}


def test_javas_http_client_works_with_its_defaults(server):
    source, url = Path(__file__).with_name("JavaClient.java"), f"http://{server.http}/v1/completions"
    printed = run(
        "java", "-Dfile.encoding=UTF-8", source, url, json.dumps(BODY), json.dumps(BODY | {"stream": True})
    )
    whole, *events, done = filter(None, printed.split("\n"))
    expected = server.generate(prompt="The sky is", max_new_tokens=5).text
    assert json.loads(whole)["choices"][0]["text"] == expected
    assert "".join(json.loads(e.removeprefix("data: "))["choices"][0]["text"] for e in events) == expected
    assert done == "data: [DONE]"


def test_curl_with_http2(server):
    url = f"http://{server.http}/v1/completions"
    answer = json.loads(run("curl", "--silent", "--http2", "--noproxy", "*", "-d", json.dumps(BODY), url))
    assert answer["choices"][0]["text"] == server.generate(prompt="The sky is", max_new_tokens=5).text
