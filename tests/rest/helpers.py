"""A server with --http, and the three clients that tests reach it with."""

import json
import socket
from contextlib import contextmanager

import httpx
import openai
from slotline.v1.tokenizer_pb2 import TokenizeRequest

from tests import folders
from tests.serving import PATIENCE, serve

MODEL = "org/tiny"
HELLO = [{"role": "user", "content": "Hello"}]

ENDLESS = {"max_tokens": 4000, "ignore_eos": True}

_TEMPLATE = """
{%- if tools %}Tools: {{ tools | tojson }} {% endif %}{{ mood }}
{%- for message in messages %}<|im_start|>{{ message.role }} {{ message.tool_call_id }} {{ message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{%- endfor %}{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"""


def save_tool_llama(folder):
    """A random Llama with SmolLM2's tokenizer, and a template that takes tools and a `mood`."""
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    return folders.add_smol_tokenizer(folders.save_llama(folder))


class Web:
    def __init__(self, server):
        self.grpc = server
        url = f"http://{server.http}"
        self.http = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False)
        transport = openai.DefaultHttpxClient(trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=transport
        )

    def tokenize(self, prompt):
        return list(self.grpc.tokenizer.Tokenize(TokenizeRequest(prompt=prompt)).token_ids)

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, **body):
        return read_events(self.http.post(path, json=body))

    def refusal(self, path, status=400, **body):
        return read_error(self.http.post(path, json=body), status)

    def connect(self):
        host, port = self.grpc.http.split(":")
        return socket.create_connection((host, int(port)), PATIENCE)

    @contextmanager
    def unread(self, path, **body):
        """Sends a request on a socket of its own, which is closed when the block ends."""
        content = json.dumps(body).encode()
        with self.connect() as connection:
            head = f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(content)}\r\n\r\n"
            connection.sendall(head.encode() + content)
            yield connection


@contextmanager
def serve_http(folder, *flags, **options):
    flags = ("--device", "cpu", "--served-name", MODEL, "--http", "127.0.0.1:0", *flags)
    with serve(folder, *flags, **options) as server:
        web = Web(server)
        with web.http, web.openai:
            yield web


def read_events(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *blocks, rest = response.text.split("\n\n")
    blocks = [block for block in blocks if block != ": ping"]
    assert rest == "" and all(block.startswith("data:") for block in blocks)
    return [data if data == "[DONE]" else json.loads(data) for data in (b[5:].strip() for b in blocks)]


def read_named_events(response):
    """Those of Responses and Messages, without pings."""
    assert response.status_code == 200, response.text
    events = []
    for block in response.text.removesuffix("\n\n").split("\n\n"):
        if not block.startswith((": ping", "event: ping")):
            name, data = block.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    return events


def read_error(response, status):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json"), (
        response.text
    )
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error
