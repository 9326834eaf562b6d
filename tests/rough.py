"""Oversized, slow, unread and keyless calls, at full size, for a server that `serve_watched` started.

tests/e2e/test_limits.py checks how each ends and what it costs, and benchmarks/stalls.py whom it delays.
"""

import asyncio
import http.client
import json
import socket
import threading
from contextlib import contextmanager, suppress

import grpc
from slotline.v1 import inference_pb2 as pb
from slotline.v1 import tokenizer_pb2

from tests.serving import PATIENCE, Connection
from tests.watched import AUTHORIZED, KEY

GENERATE = "/slotline.v1.InferenceService/Generate"
CHECK, WATCH = "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"
REFLECT = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HEALTHZ = b"GET /healthz HTTP/1.1\r\nHost: a\r\n"
MEGABYTE = "word 123 " * 111_000
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 65536)]
# Its answer has 21,000 logprobs.
SCORED = {
    "tokens": {"ids": [5, 6, 7, 8] * 250},
    "max_new_tokens": 0,
    "output": {"prompt_logprobs": True, "top_logprobs": 20},
}
ECHOED = {"prompt": [5, 6, 7, 8] * 250, "max_tokens": 0, "echo": True, "logprobs": 20}


# gRPC.


def submit(server, metadata=AUTHORIZED, **fields):
    return server.inference.Generate.future(pb.GenerateRequest(**fields), PATIENCE, metadata)


def empty_messages(count):
    """A GenerateRequest whose chat has this many, at two bytes each."""
    one = pb.Chat(messages=[{}]).SerializeToString()
    wrapper = pb.DESCRIPTOR.message_types_by_name["GenerateRequest"].fields_by_name["chat"].number << 3 | 2
    sized = pb.GenerateRequest(request_id=one * count).SerializeToString()[1:]  # a length, and the bytes
    return bytes([wrapper]) + sized


def compressed(server, data, metadata, count=8, method=GENERATE):
    call = server.channel.unary_unary(method).future
    return [call(data, PATIENCE, metadata, compression=grpc.Compression.Gzip) for _ in range(count)]


def tokenize(server, text, count):
    request = tokenizer_pb2.TokenizeRequest(prompt=text)
    return [server.tokenizer.Tokenize.future(request, PATIENCE, AUTHORIZED) for _ in range(count)]


def cancel_once_sent(server, method, data, count):
    """Each call is cancelled as its last byte leaves, so the server learns of both together."""

    async def send(channel):
        call = channel.stream_stream(method)(metadata=AUTHORIZED)
        with suppress(grpc.RpcError):  # There may be no room for it.
            await call.write(data)
        call.cancel()

    async def main():
        async with grpc.aio.insecure_channel(server.target, [("grpc.enable_http_proxy", 0)]) as channel:
            await asyncio.gather(*(send(channel) for _ in range(count)))

    asyncio.run(main())


@contextmanager
def unsent_requests(server, count, method=GENERATE):
    """Calls that have sent their headers, and no message."""
    over = threading.Event()
    call = server.channel.stream_unary(method).future
    calls = [call(iter(over.wait, True), PATIENCE, AUTHORIZED) for _ in range(count)]
    try:
        yield calls
    finally:
        for each in calls:
            each.cancel()
        over.set()


@contextmanager
def unread_streams(server, count):
    """One after another, so that the queue never fills."""
    narrow, streams = Connection(server.target, SMALL_WINDOW), []
    with narrow.channel:
        for _ in range(count):
            streams.append(
                narrow.inference.GenerateStream(pb.GenerateRequest(**SCORED), PATIENCE, AUTHORIZED)
            )
            streams[-1].initial_metadata()
            submit(server, prompt="a", max_new_tokens=1).result()  # It has the turn after that one.
        yield streams


def deep_tool(depth, width=120_000):
    default = "[" * depth + ",".join("0" * width) + "]" * depth
    return {"name": "f", "parameters_json_schema": '{"properties":{"a":{"default":' + default + "}}}"}


# HTTP.


def connect(server, window=None):
    connection = socket.socket()
    if window:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
    connection.settimeout(PATIENCE)
    host, port = server.http.split(":")
    connection.connect((host, int(port)))
    return connection


def head(path, length, key=KEY, more=""):
    size = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
    return f"POST {path} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {key}\r\n{size}\r\n{more}\r\n".encode()


def request(path, body, key=KEY, more=""):
    content = json.dumps(body, separators=(",", ":")).encode()
    return head(path, len(content), key, more) + content


def response(connection):
    """Its status and body, or None and nothing if the connection was closed."""
    try:
        answer = http.client.HTTPResponse(connection)
        answer.begin()
        return answer.status, answer.read()
    except (ConnectionError, http.client.IncompleteRead):
        return None, b""


def exchange(server, data):
    with connect(server) as connection:
        with suppress(ConnectionError):
            connection.sendall(data)
        return response(connection)


def post(server, path, key=KEY, **body):
    status, content = exchange(server, request(path, body, key))
    return status, json.loads(content)


@contextmanager
def left_open(server, data, count, window=None):
    connections = []
    try:
        for _ in range(count):
            connections.append(connect(server, window))
            with suppress(ConnectionError):
                connections[-1].sendall(data)
        yield connections
    finally:
        for connection in connections:
            connection.close()
