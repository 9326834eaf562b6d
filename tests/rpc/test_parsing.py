"""A request that is inflated and parsed in pieces is the one that protobuf reads whole."""

import asyncio
import gzip
import random
import zlib

import pytest
from google.protobuf.descriptor import FieldDescriptor
from slotline.server.errors import CallError
from slotline.server.generation.ledger import Hold, Ledger
from slotline.server.rpc import embedding, inference, parsing, tokenizer
from slotline.v1 import inference_pb2 as pb
from slotline.v1 import tokenizer_pb2


def parse(data, kind=pb.GenerateRequest):
    async def run():
        async with Hold(Ledger()) as hold:
            return await parsing.parse(data, kind, hold)

    return asyncio.run(run())


def ids(count, seed=0):
    draw = random.Random(seed)
    return [draw.getrandbits(draw.choice([6, 13, 20, 32])) for _ in range(count)]


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress])
@pytest.mark.parametrize("count", [10, 50_000, 300_000])
def test_long_lists_keep_their_numbers_and_their_neighbours(pack, count):
    request = pb.GenerateRequest(
        model="m",
        tokens={"ids": ids(count)},
        stopping={"strings": ["a"], "token_ids": ids(count, 1)},
        priority=-1,
    )
    assert parse(pack(request.SerializeToString())) == request
    request = tokenizer_pb2.DetokenizeRequest(token_ids=ids(count), keep_special_tokens=True)
    assert parse(pack(request.SerializeToString()), type(request)) == request


def test_fields_that_come_twice_merge_as_protobuf_says():
    long, text = pb.GenerateRequest(tokens={"ids": ids(300_000)}), pb.GenerateRequest(prompt="a")
    for parts in ((long, text), (text, long), (long, long), (long, text, long)):
        data = b"".join(part.SerializeToString() for part in parts)
        assert parse(data) == pb.GenerateRequest.FromString(data)


def test_a_long_list_that_ends_within_a_number_is_refused():
    data = pb.GenerateRequest(tokens={"ids": [1] * 300_000}).SerializeToString()
    with pytest.raises(CallError, match="not a GenerateRequest"):
        parse(data[:-1] + b"\x81" + pb.GenerateRequest(priority=1).SerializeToString())


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data + b"a", lambda data: data * 2])
def test_damaged_compression_is_refused(damage):
    with pytest.raises(CallError, match="not a GenerateRequest"):
        parse(damage(gzip.compress(pb.GenerateRequest(prompt="a").SerializeToString())))


def test_no_request_can_start_as_a_deflated_one_does():
    for service in (inference.SERVICE, tokenizer.SERVICE, embedding.SERVICE):
        for method in service.methods:
            field = method.input_type.fields_by_number.get(15)
            assert field is None or field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_MESSAGE)
