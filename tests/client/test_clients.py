"""Both clients, against a real server."""

import asyncio

import grpc
import pytest
from slotline.client import AsyncClient
from slotline.v1 import inference_pb2 as pb

from tests.serving import joined, wait_until

COUNT = "one, two, three,"
ENDLESS = {"max_new_tokens": 3000, "ignore_eos": True}


def test_text_ids_and_a_stream_give_one_answer(client):
    answer = client.generate(COUNT, max_new_tokens=4, temperature=0)
    assert answer.text == " four, five,"
    assert client.generate(client.tokenize(COUNT).token_ids, max_new_tokens=4).token_ids == answer.token_ids
    assert client.detokenize(answer.token_ids).text == answer.text
    with client.stream(COUNT, max_new_tokens=4, stop=" five") as stream:
        whole = joined(stream)
    assert (whole.text, whole.request_id) == (" four,", stream.request_id)


def test_a_chat_is_tokenized_with_its_template(client):
    ids = client.tokenize([{"role": "user", "content": "Hi"}]).token_ids
    assert client.detokenize(ids, keep_special_tokens=True).text.endswith(
        "Hi<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_stream_can_be_aborted_before_its_first_message(client):
    with client.stream(COUNT, **ENDLESS) as stream:
        assert client.abort(stream.request_id).aborted
        assert joined(stream).finish_reason == pb.FINISH_REASON_ABORTED


def test_leaving_the_block_cancels(client, smol):
    with client.stream(COUNT, **ENDLESS) as stream:
        next(stream)
        wait_until(lambda: client.health().load.running_requests)
    with pytest.raises(grpc.RpcError) as caught:
        list(stream)
    assert caught.value.code() == grpc.StatusCode.CANCELLED
    smol.wait_until_idle()


def test_the_server_explains_an_id_that_cannot_be_a_header(client):
    with pytest.raises(grpc.RpcError) as caught:
        client.generate(COUNT, request_id="é")
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_the_async_client(smol):
    async def scenario():
        async with AsyncClient(smol.target) as client:
            ids = (await client.tokenize(COUNT)).token_ids
            answer = await client.generate(ids, max_new_tokens=2)
            assert (await client.detokenize(answer.token_ids)).text == answer.text == " four,"

            async with client.stream(COUNT, **ENDLESS) as stream:
                assert (await client.abort(stream.request_id)).aborted
                assert joined([piece async for piece in stream]).finish_reason == pb.FINISH_REASON_ABORTED

            with pytest.raises(grpc.RpcError) as caught:
                async with client.stream(COUNT, model="another") as stream:
                    await anext(stream)
            assert caught.value.code() == grpc.StatusCode.NOT_FOUND

            async with client.stream(COUNT, **ENDLESS) as stream:
                assert (await anext(stream)).text.startswith(" four")
            await asyncio.to_thread(smol.wait_until_idle)
            assert (await client.health()).state == pb.SERVER_STATE_SERVING

    asyncio.run(scenario())
