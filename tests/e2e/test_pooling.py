"""Embeddings and reranking through real sockets and clients, against sentence-transformers."""

import json
import random
import shlex
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from slotline.client import Client
from slotline.server.app.process import _example
from slotline.server.checkpoints.checkpoint import Checkpoint
from slotline.server.cli import app
from slotline.server.errors import StartupError
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer
from typer.testing import CliRunner

from tests.models.direct import edited_copy
from tests.models.tiny import LLAMA, tiny
from tests.serving import SMOL, serve, wait_until

from .helpers import refused

MINI, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTENCE = "The tide came in at dawn , and 12 boats rose . Café naïve 東京 harbour ? lighthouse"
WORDS = SENTENCE.split()
DOCUMENTS = ["Cats sleep a lot.", "Berlin has about 3.7 million inhabitants.", "Berlin has many museums."]
QUESTION = "How many people live in Berlin?"
ENCODER = {"hidden_size": 240, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 328}
BAD = "INVALID_ARGUMENT"


def texts(count, longest, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, longest))) for _ in range(count)]


def vectors(response):
    return np.array([embedding.values for embedding in response.embeddings])


def logits(response):
    return [ranking.logit for ranking in sorted(response.results, key=lambda ranking: ranking.index)]


def serving(model, *flags):
    return serve(model, "--device", "cpu", "--http", "127.0.0.1:0", *flags)


@pytest.fixture(scope="module")
def mini():
    with serving(MINI) as server, Client(server.target) as server.client:
        yield server


@pytest.fixture(scope="module")
def marco():
    with serving(MARCO) as server, Client(server.target) as server.client:
        yield server


def add_modules(folder, pooling, *more, **settings):
    kinds = ["Transformer", "Pooling", *more]
    modules = [
        {
            "idx": at,
            "name": str(at),
            "path": f"{at}_{kind}" * bool(at),
            "type": f"sentence_transformers.models.{kind}",
        }
        for at, kind in enumerate(kinds)
    ]
    (folder / "1_Pooling").mkdir()
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 240} | pooling))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    return folder


def save_random(folder, kind, model_type, tokenizer, **settings):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    torch.manual_seed(0)
    settings |= {"vocab_size": len(tokenizer), "initializer_range": 0.06}
    kind.from_config(AutoConfig.for_model(model_type, **settings)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", [MINI, E5])
def test_embeddings_agree_whatever_else_is_in_the_batch(name):
    batches = [texts(1, 9), texts(30, 40, seed=1), [*texts(4, 150, seed=2), " ".join(WORDS * 40), " "]]
    with serving(name) as server, Client(server.target) as client, ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda batch: client.embed(batch, truncate=True), batches))
        server.wait_until_idle()
    oracle = SentenceTransformer(name, device="cpu")
    for batch, response in zip(batches, found, strict=True):
        np.testing.assert_allclose(vectors(response), oracle.encode(batch), atol=1e-4, rtol=0)


def test_reranking_agrees_also_where_it_cuts(marco):
    oracle, documents = CrossEncoder(MARCO, device="cpu"), [*DOCUMENTS, " ".join(WORDS * 40), *texts(3, 99)]
    for query in (QUESTION, " ".join(WORDS * 30)):
        response = marco.client.rerank(query, documents, truncate=True)
        assert logits(response) == pytest.approx(oracle.predict([(query, d) for d in documents]), abs=1e-4)
    best = marco.client.rerank(QUESTION, DOCUMENTS, top_n=2).results
    assert [ranking.index for ranking in best] == [1, 2]
    assert best[1].relevance_score == pytest.approx(1 / (1 + np.exp(-best[1].logit)))


@pytest.mark.parametrize("mode", ["cls", "max"])
def test_xlm_roberta(tmp_path, mode):
    settings = ENCODER | {"max_position_embeddings": 66, "type_vocab_size": 1}
    save_random(tmp_path, AutoModel, "xlm-roberta", "FacebookAI/roberta-base", **settings)
    add_modules(
        tmp_path, {"pooling_mode": mode}, prompts={"query": "Ask: ", "p": "Say: "}, default_prompt_name="p"
    )
    oracle, batch = SentenceTransformer(str(tmp_path), device="cpu"), texts(6, 12)
    with serving(tmp_path) as server, Client(server.target) as client:
        assert client.health().model.context_length == 64
        for name in (None, "query"):
            expected = oracle.encode(batch, prompt_name=name)
            np.testing.assert_allclose(vectors(client.embed(batch, prompt_name=name)), expected, atol=1e-4)


def test_an_xlm_roberta_cross_encoder(tmp_path):
    settings = ENCODER | {"max_position_embeddings": 514, "type_vocab_size": 1, "num_labels": 1}
    save_random(
        tmp_path, AutoModelForSequenceClassification, "xlm-roberta", "FacebookAI/roberta-base", **settings
    )
    expected = CrossEncoder(str(tmp_path), device="cpu").predict([(QUESTION, d) for d in DOCUMENTS])
    with serving(tmp_path) as server, Client(server.target) as client:
        results = client.rerank(QUESTION, DOCUMENTS).results
    assert {r.index: r.relevance_score for r in results} == pytest.approx(dict(enumerate(expected)), abs=1e-5)


def test_a_decoder_pools_its_last_token_in_chunks_and_from_the_cache(tmp_path):
    save_random(tmp_path, AutoModel, "qwen3", SMOL, **LLAMA)  # It has no head.
    add_modules(tmp_path, {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, "Normalize")
    batch = [f"{' '.join(WORDS)} {text}" for text in texts(5, 30)]
    with serving(tmp_path, "--step-tokens", 23) as server, Client(server.target) as client:
        response = client.embed(batch)
    assert response.usage.cached_prompt_tokens > 4 * len(WORDS)
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(batch)
    np.testing.assert_allclose(vectors(response), expected, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("model_type", "mode"), [("bert", "mean"), ("qwen3", "lasttoken")])
def test_on_a_gpu(tmp_path, model_type, mode):
    torch.manual_seed(0)
    settings = (ENCODER | {"vocab_size": 517} if model_type == "bert" else LLAMA) | {
        "initializer_range": 0.06
    }
    model = AutoModel.from_config(AutoConfig.for_model(model_type, **settings)).eval()
    model.save_pretrained(tmp_path)
    add_modules(tmp_path, {"pooling_mode": mode})
    rng = random.Random(0)
    batches = [
        [[rng.randrange(3, 517) for _ in range(n)] for n in sizes]
        for sizes in ([1], [5, 9], range(1, 250, 5))
    ]
    with serve(
        tmp_path, "--device", "cuda", "--http", "127.0.0.1:0", "--step-tokens", 512, "--kv-slots", 4096
    ) as server:
        dtype = getattr(torch, server.health().model.dtype)
        answers = [
            httpx.post(f"http://{server.http}/v1/embeddings", json={"input": batch}).json()
            for batch in batches
        ]
    found = torch.tensor([entry["embedding"] for answer in answers for entry in answer["data"]])

    @torch.inference_mode()
    def expected():
        hidden = [
            model(torch.tensor([ids])).last_hidden_state[0].float() for batch in batches for ids in batch
        ]
        return torch.stack([states.mean(0) if mode == "mean" else states[-1] for states in hidden])

    exact = expected()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    assert (found - exact).abs().mean() <= 1.5 * (expected() - exact).abs().mean()


@pytest.mark.parametrize("name", ["mini", "marco"])
def test_the_logs_example_is_a_call_that_the_model_serves(request, name):
    server = request.getfixturevalue(name)
    *_, data, target, method = shlex.split(_example(server.server))
    assert (target, method.partition("/")[0]) == (server.target, "slotline.v1.EmbeddingService")
    response = getattr(server.client, method.partition("/")[2].lower())(**json.loads(data))
    if name == "mini":
        assert vectors(response).shape == (1, 384)
    else:
        assert [ranking.index for ranking in response.results] == [1, 0]


def test_the_commands_say_what_the_model_can_do(mini):
    health, chat = (CliRunner().invoke(app, [name, "--target", mini.target]) for name in ("health", "chat"))
    assert "\ntasks     embed\n" in health.stdout and "adapters" not in health.stdout
    assert (chat.exit_code, chat.stderr) == (1, f"error: {MINI} can embed, and cannot chat\n")


def test_openais_client(mini):
    client, own = openai.OpenAI(base_url=f"http://{mini.http}/v1", api_key="-"), mini.client.embed(DOCUMENTS)
    ids = [list(mini.client.tokenize(text).token_ids) for text in DOCUMENTS]
    for fields in ({"input": DOCUMENTS}, {"input": ids, "encoding_format": "float"}):
        response = client.embeddings.create(model=MINI, **fields)
        np.testing.assert_allclose([entry.embedding for entry in response.data], vectors(own), atol=1e-6)
        assert response.usage.prompt_tokens == own.usage.prompt_tokens == sum(map(len, ids))
    (short,) = client.embeddings.create(model=MINI, input=ids[0], dimensions=32).data
    start = vectors(own)[0, :32]
    np.testing.assert_allclose(short.embedding, start / np.linalg.norm(start), atol=1e-6)
    with pytest.raises(openai.BadRequestError, match=r"input\[1\] is empty"):
        client.embeddings.create(model=MINI, input=["a", ""])
    assert 'gen_ai_operation_name="embeddings"' in httpx.get(f"http://{mini.http}/metrics").text


def test_coheres_clients(marco):
    cohere = pytest.importorskip("cohere")
    where, fields = {"api_key": "-", "base_url": f"http://{marco.http}"}, {"model": MARCO, "query": QUESTION}
    newer = cohere.ClientV2(**where).rerank(documents=DOCUMENTS, top_n=2, **fields)
    older = cohere.Client(**where).rerank(
        documents=[{"text": d} for d in DOCUMENTS], return_documents=True, **fields
    )
    assert [result.index for result in newer.results] == [1, 2] and newer.results[0].relevance_score > 0.99
    assert [result.document.text for result in older.results] == [DOCUMENTS[at] for at in (1, 2, 0)]


@pytest.mark.parametrize(
    ("batch", "options", "phrase"),
    [
        ([], {}, "texts is empty"),
        (["a", ""], {}, "texts[1] is empty"),
        (["a"] * 2049, {}, "the limit is 2048"),
        (["a"] * 1500 + ["a " * 255], {}, "texts[1500] has 257 tokens; the limit is 256"),
        (["a" * 2_000_000], {"truncate": True}, "bytes"),
        (["a"], {"dimensions": 385}, "from 1 to 384"),
        (["a"], {"prompt_name": "query"}, "this checkpoint's are: none"),
    ],
)
def test_bad_texts(mini, batch, options, phrase):
    with refused(BAD, phrase):
        mini.client.embed(batch, **options)
    mini.wait_until_idle()


def test_a_model_serves_its_own_task(mini, marco):
    assert (mini.health().model.tasks, marco.health().model.tasks) == (["embed"], ["rerank"])
    with serve(tiny("llama").folder, "--kv-slots", 64) as server, Client(server.target) as client:
        for call in (
            lambda: mini.client.generate("a"),
            lambda: mini.client.rerank("a", ["b"]),
            lambda: marco.client.embed("a"),
            lambda: client.embed("a"),
        ):
            with refused("FAILED_PRECONDITION", "and cannot"):
                call()


def test_abort(mini):
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(mini.client.embed, texts(2000, 150), request_id="long", truncate=True)
        wait_until(lambda: any(live.running for live in mini.client.list_requests().requests))
        assert vectors(mini.client.embed("Urgent.", priority=1)).shape == (1, 384)
        assert mini.abort("long").aborted and mini.is_idle()
        with refused("CANCELLED", "aborted"):
            call.result()


@pytest.mark.parametrize(
    ("pooling", "more", "config", "phrase"),
    [
        ({"pooling_mode": "lasttoken"}, ["Dense"], {}, "a Dense module"),
        ({"pooling_mode": "mean"}, [], {}, "decoders must pool their last token"),
        ({"pooling_mode_weightedmean_tokens": True}, [], {}, "pools by weightedmean_tokens"),
        ({"pooling_mode": "lasttoken"}, [], {"is_causal": False}, "sets is_causal"),
    ],
)
def test_what_is_not_implemented_is_refused(tmp_path, pooling, more, config, phrase):
    add_modules(edited_copy(tiny("qwen3").folder, tmp_path, **config), pooling, *more)
    with pytest.raises(StartupError, match=phrase):
        Checkpoint.open(str(tmp_path))
