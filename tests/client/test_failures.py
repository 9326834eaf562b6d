"""The blocking client's error paths, on grpcio-testing's fake channel."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import grpc_testing
import pytest
from slotline.client import Client
from slotline.v1 import inference_pb2 as pb

from tests.serving import wait_until

SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"]


@pytest.fixture
def channel():
    return grpc_testing.channel([SERVICE], grpc_testing.strict_real_time())


@pytest.fixture
def caller():
    with ThreadPoolExecutor(1) as pool:
        yield pool


def test_a_refusal_keeps_its_status_and_trailers(channel, caller):
    result = caller.submit(Client(channel=channel).generate, "a", timeout=60)
    _, _, call = channel.take_unary_unary(SERVICE.methods_by_name["Generate"])
    pushback = (("grpc-retry-pushback-ms", "50"),)
    call.terminate(None, pushback, grpc.StatusCode.RESOURCE_EXHAUSTED, "the queue is full")
    error = result.exception()
    assert (error.code(), error.details()) == (grpc.StatusCode.RESOURCE_EXHAUSTED, "the queue is full")
    assert pushback[0] in error.trailing_metadata()


def test_a_stream_that_breaks_gives_its_pieces_and_then_raises(channel, caller):
    texts = []

    def read():
        with Client(channel=channel).stream("a", timeout=60) as stream:
            for piece in stream:
                texts.append(piece.text)

    result = caller.submit(read)
    _, _, call = channel.take_unary_stream(SERVICE.methods_by_name["GenerateStream"])
    call.send_initial_metadata(())
    call.send_response(pb.GenerateResponse(text="so far"))
    wait_until(lambda: texts)
    call.terminate((), grpc.StatusCode.INTERNAL, "the step failed")
    assert (result.exception().code(), texts) == (grpc.StatusCode.INTERNAL, ["so far"])


def test_an_exception_in_the_block_cancels_the_call(channel, caller):
    def read():
        with Client(channel=channel).stream("a"):
            raise LookupError

    result = caller.submit(read)
    _, _, call = channel.take_unary_stream(SERVICE.methods_by_name["GenerateStream"])
    call.send_initial_metadata(())
    assert isinstance(result.exception(), LookupError)
    call.cancelled()  # raises unless the client cancelled
