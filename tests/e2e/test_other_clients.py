"""Readers that expect more than our own clients do."""

import json

import httpx
from grpc_reflection.v1alpha import reflection_pb2

from tests import scripted
from tests.serving import PATIENCE, serve


def test_reflection_answers_under_its_final_name_too(bare):
    method = bare.channel.stream_stream(
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
        reflection_pb2.ServerReflectionRequest.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )
    name = "slotline.v1.InferenceService"
    questions = [{"list_services": "*"}, {"file_containing_symbol": name}]
    listing, files = method(iter([reflection_pb2.ServerReflectionRequest(**q) for q in questions]))
    assert name in [service.name for service in listing.list_services_response.service]
    assert b"GenerateStream" in files.file_descriptor_response.file_descriptor_proto[0]


def test_no_character_ends_a_streams_line_early(tmp_path):
    text = "a\u2028b\u2029c\x85d\x0ce"
    scripted.build(tmp_path, text)
    body = {"prompt": "Hello", "max_tokens": 40, "temperature": 0, "stream": True}
    with (
        serve(tmp_path, "--dtype", "float32", "--kv-slots", 256, "--http", "127.0.0.1:0") as server,
        httpx.Client(base_url=f"http://{server.http}", timeout=PATIENCE, trust_env=False) as http,
        http.stream("POST", "/v1/completions", json=body) as response,
    ):
        *events, done = (line.removeprefix("data: ") for line in response.iter_lines() if line)
    assert done == "[DONE]"
    assert "".join(json.loads(event)["choices"][0]["text"] for event in events) == text
