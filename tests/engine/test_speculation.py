"""Speculation changes no answer: through real servers, with and without it."""

import copy
import shutil
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file, save_file
from slotline.server.checkpoints.checkpoint import Checkpoint
from slotline.server.engine.options import EngineOptions
from slotline.server.engine.request import Request, Sampling
from slotline.server.engine.runner.mtp import MtpDrafter
from slotline.server.engine.scheduler import admission, drafts
from slotline.server.engine.startup import build_engine
from slotline.server.errors import StartupError
from slotline.server.models.predictor import Predictor

from tests.models.direct import load
from tests.models.tiny import _RECIPES, VOCABULARY, random_model, tiny
from tests.serving import serve, serve_process, wait_until

from .test_memory import FIELDS, abort_midway, assert_right, ids, serving, together
from .test_whole_path import launch_steps_ahead, pool_of_nan  # noqa: F401

# Few tokens to choose from, so that answers repeat themselves, and drafts are both right and wrong.
FEW = dict.fromkeys((7, 8, 9), 90)
SAMPLINGS = [
    {"logit_bias": FEW},
    {"logit_bias": FEW, "temperature": 4, "seed": 1, "top_p": 0.9},
    {"logit_bias": FEW, "frequency_penalty": 0.3, "presence_penalty": 0.2, "repetition_penalty": 1.02},
    {"temperature": 1, "seed": 2},
    {"logit_bias": dict.fromkeys(FEW, 1e4), "temperature": 100, "seed": 3},  # Most drafts are rejected.
]
UNGUESSABLE = {"logit_bias": {50: 1e4}}  # by the head that `with_predictor` makes


def converse(server):
    """Alone, in a batch, after an abort, from the prefix cache, and crowded out."""
    exchanges = [together(server, [ids(n, 30)], 60, sampling=s)[0] for n, s in enumerate(SAMPLINGS)]
    prompts = [ids(n, 9 + 7 * n) for n in range(3)]
    calls = [
        server.submit(tokens={"ids": prompt}, max_new_tokens=50, sampling=sampling, **FIELDS)
        for prompt, sampling in zip(prompts, SAMPLINGS, strict=False)
    ]
    exchanges += [(prompt, call.result()) for prompt, call in zip(prompts, calls, strict=True)]
    assert any(abort_midway(server, [7, 8, 9] * 20) for _ in range(20))
    prompt, answer = exchanges[0]
    exchanges += together(server, [[*prompt, *answer.token_ids, 5]], 20, sampling=SAMPLINGS[1])
    stopping = {"token_ids": [9], "min_new_tokens": 70, "ignore_eos": True}
    crowded = together(
        server, [ids(n, 40) for n in range(20, 24)], 99, sampling=SAMPLINGS[1], stopping=stopping
    )
    assert any(response.usage.preemptions for _, response in crowded)
    server.wait_until_idle()
    return exchanges + crowded


def answers(exchanges):
    return [(list(response.token_ids), response.finish_reason) for _, response in exchanges]


def assert_both_right_and_wrong(exchanges):
    drafted = sum(response.usage.draft_tokens for _, response in exchanges)
    assert 10 < sum(response.usage.accepted_draft_tokens for _, response in exchanges) < drafted - 10
    assert any(
        2 * response.usage.accepted_draft_tokens < response.usage.draft_tokens for _, response in exchanges
    )


def with_predictor(name, folder, likely=tuple(FEW)):
    """Returns a model of one attention layer, which the checkpoint in `folder` has as its predictor."""
    model_type, settings = _RECIPES[name]
    layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "mlp_only_layers": []}
    predictor = random_model(model_type, settings | layer)
    predictor.save_pretrained(folder / "layer")
    tensors = {
        key.replace("model.", "mtp."): value
        for key, value in load_file(folder / "layer/model.safetensors").items()
        if "layers" in key or key == "model.norm.weight"
    }
    generator = torch.Generator().manual_seed(1)
    tensors["mtp.fc.weight"] = torch.randn(240, 480, generator=generator) / 22
    for part in ("embedding", "hidden"):
        tensors[f"mtp.pre_fc_norm_{part}.weight"] = torch.randn(240, generator=generator) * 0.3
    shutil.copytree(tiny(name).folder, folder, dirs_exist_ok=True)
    everything = load_file(folder / "model.safetensors")
    # The head makes a few tokens likely, or a random predictor would never be right.
    everything["lm_head.weight"][[token not in likely for token in range(VOCABULARY)]] *= 0.01
    save_file(everything | tensors, folder / "model.safetensors")
    return predictor.model, everything | tensors


@pytest.fixture(autouse=True)
def hopeful_admission(monkeypatch):
    monkeypatch.setattr(admission, "_FIRST_GUESS", 2)  # so that answers outgrow the pool


@pytest.mark.parametrize(
    ("name", "kind"), [("llama", "ngram"), ("gemma3", "ngram"), ("qwen3.5", "ngram"), ("qwen3.5", "mtp")]
)
def test_answers_are_the_same(name, kind, tmp_path):
    folder = tiny(name).folder
    if kind == "mtp":
        with_predictor(name, folder := tmp_path)
    with serving(folder, "cpu", 300) as server:
        plain = converse(server)
    with serving(folder, "cpu", 300, "--speculate", kind) as server:
        drafted = converse(server)
    assert answers(drafted) == answers(plain)
    assert_both_right_and_wrong(drafted)
    for (_, one), (_, other) in zip(drafted, plain, strict=True):
        assert [p.logprob for p in one.logprobs] == pytest.approx(
            [p.logprob for p in other.logprobs], abs=1e-4
        )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "kind"),
    [("llama", "ngram"), ("gemma3", "ngram"), ("glm4-moe-lite", "ngram"), ("qwen3.5", "mtp")],
)
def test_on_a_gpu(name, kind, tmp_path, monkeypatch):
    import triton

    folder, model = tiny(name).folder, tiny(name)
    if kind == "mtp":
        _, tensors = with_predictor(name, folder := tmp_path)
        head = torch.nn.Parameter(tensors["lm_head.weight"].bfloat16().float())
        monkeypatch.setattr(model.oracle.lm_head, "weight", head)
    with serving(folder, "cuda", 300, "--speculate", kind, "--step-tokens", 64) as server:
        compiled = []
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
        )
        exchanges = converse(server)
    assert compiled == []
    assert_both_right_and_wrong(exchanges)
    assert_right(exchanges, name, "cuda")


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", "qwen3-next"])
def test_the_predictors_logits_are_those_of_transformers_layers(name, tmp_path, monkeypatch):
    layer, tensors = with_predictor(name, tmp_path, likely=range(10))
    seen, draft, predict = [], MtpDrafter.draft, Predictor.predict

    def noting_tokens(self, lengths):
        seen.append((next(iter(lengths)).tokens.tolist(), []))
        return draft(self, lengths)

    def noting_logits(self, batch, hidden, logits):
        hidden = predict(self, batch, hidden, logits)
        seen[-1][1].append(logits[0].clone())
        return hidden

    monkeypatch.setattr(MtpDrafter, "draft", noting_tokens)
    monkeypatch.setattr(Predictor, "predict", noting_logits)
    with serving(tmp_path, "cpu", 300, "--speculate", "mtp", "--step-tokens", 13) as server:
        seen.clear()
        with monkeypatch.context() as patch:
            patch.setattr(drafts, "_MOST_MISSES", 2)  # so that it guesses in every step, and is right in some
            ((_, answer),) = together(server, [ids(0, 40)], 40)
        together(server, [ids(1, 40)], 40, sampling=UNGUESSABLE)
    assert answer.usage.accepted_draft_tokens > 0 and max(len(found) for _, found in seen) == 4
    # What a wrong guess left behind must be right even if no guess follows it at once.
    assert any(len(later) > len(earlier) + 5 for (earlier, _), (later, _) in pairwise(seen))

    def normed(x, part):
        return torch.rms_norm(
            x, [240], 1 + tensors[f"mtp.pre_fc_norm_{part}.weight"], layer.config.rms_norm_eps
        )

    target = tiny(name).oracle.model
    with torch.inference_mode():
        for tokens, found in seen:
            hidden = target(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state[0]
            for logits in found:
                embedded = target.embed_tokens(torch.tensor(tokens[1:]))
                x = (
                    torch.cat((normed(embedded, "embedding"), normed(hidden, "hidden")), 1)
                    @ tensors["mtp.fc.weight"].T
                )
                last = layer(inputs_embeds=x[None], use_cache=False).last_hidden_state[0, -1:]
                torch.testing.assert_close(logits, (last @ tensors["lm_head.weight"].T)[0], atol=1e-4, rtol=0)
                hidden, tokens = torch.cat((hidden, last)), [*tokens, int(logits.argmax())]


def test_two_ranks(tmp_path):
    with_predictor("qwen3.5", tmp_path)
    flags = ("--device", "cpu", "--dtype", "float32", "--kv-slots", 300)
    with serve(tmp_path, *flags) as server:
        plain = together(server, [ids(0, 30), ids(1, 9)], 60, sampling=SAMPLINGS[2])
    with serve_process(tmp_path, *flags, "--speculate", "mtp", "--tensor-parallel", 2) as server:
        drafted = together(server, [ids(0, 30), ids(1, 9)], 60, sampling=SAMPLINGS[2])
    assert answers(drafted) == answers(plain)
    assert sum(response.usage.accepted_draft_tokens for _, response in drafted) > 0


class NoThirdSeven:
    """A constraint with a memory."""

    def __init__(self):
        self.last = ()

    def advance(self, token):
        self.last = (*self.last[-1:], token)

    @property
    def mask(self):
        return (b"\x7f" if self.last == (7, 7) else b"\xff").ljust(4 * -(-VOCABULARY // 32), b"\xff")

    def copy(self):
        return copy.copy(self)


def run_a_step_ahead(folder, kind, requests, monkeypatch):
    """As on a GPU. Returns each request's tokens, how many of all were guessed, and the steps."""
    options = EngineOptions(device="cpu", dtype="float32", kv_slots=1024, speculate=kind)
    engine, reports, steps = build_engine(Checkpoint.open(str(folder)), options), [], []
    forward = engine._runner.forward
    monkeypatch.setattr(engine._runner, "forward", lambda step: steps.append(step) or forward(step))
    launch_steps_ahead(engine, monkeypatch)
    for request in requests:
        engine.submit(request)
    engine.start(reports.append)
    wait_until(lambda: sum(len(report.endings) for report in reports) == len(requests))
    engine.stop()
    found, accepted = [[] for _ in requests], 0
    for report in reports:
        for tokens, request in zip(found, requests, strict=True):
            tokens += report.accepted[request].tokens if request in report.accepted else []
            tokens += [report.tokens[request]] if request in report.tokens else []
        accepted += sum(len(run.tokens) for run in report.accepted.values())
    return found, accepted, steps


@pytest.mark.parametrize(("name", "kind"), [("llama", "ngram"), ("qwen3.5", "mtp")])
def test_drafts_are_planned_while_a_step_is_in_flight(name, kind, tmp_path, monkeypatch):
    folder = tiny(name).folder
    if kind == "mtp":
        with_predictor(name, folder := tmp_path)

    def run(kind):
        sampling = Sampling(temperature=1, logit_bias={7: 32, 8: 30}, frequency_penalty=0.02)
        requests = [Request([5], 90, sampling), Request([6], 90, sampling, constraint=NoThirdSeven())]
        return run_a_step_ahead(folder, kind, requests, monkeypatch)

    (plain, _, _), (drafted, accepted, _) = run(None), run(kind)
    assert drafted == plain and accepted > 20


def test_streams_whose_guesses_fail_try_together_once_in_64_steps(tmp_path, monkeypatch):
    with_predictor("qwen3.5", tmp_path)
    requests = [Request(ids(n, 9 + 20 * n), 200, Sampling(**UNGUESSABLE)) for n in range(3)]
    found, _, steps = run_a_step_ahead(tmp_path, "mtp", requests, monkeypatch)
    assert found == [[50] * 200] * 3
    assert [len(step.drafts) for step in steps[70:198] if step.drafts] == [3, 3]
    assert sum(step.serial for step in steps[70:198]) == 4  # those, and the one before each


def test_a_real_model_with_constraints_and_stops(monkeypatch):
    monkeypatch.setattr(drafts, "_SHORTEST_MATCH", 2)
    text = "The tide came in, and the boats rose.\nThe tide went out, and the boats sank.\n"
    calls = [
        {"prompt": text * 3, "stopping": {"strings": ["tide went"]}},
        {"prompt": text * 3, "constraint": {"regex": "(The tide came in, and the (cats|dogs) rose. ){2}"}},
    ]
    found = []
    for flags in ((), ("--speculate", "ngram")):
        with serve(
            "HuggingFaceTB/SmolLM2-135M-Instruct", "--dtype", "float32", "--kv-slots", 512, *flags
        ) as server:
            found.append(
                [server.generate(max_new_tokens=40, output={"logprobs": True}, **call) for call in calls]
            )
    for plain, drafted in zip(*found, strict=True):
        assert (drafted.text, drafted.token_ids) == (plain.text, plain.token_ids)
        assert len(drafted.logprobs) == len(drafted.token_ids) >= drafted.usage.accepted_draft_tokens > 3
    assert found[1][0].text == "The tide came in, and the boats rose.\nThe "


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_a_checkpoint_without_a_predictor_is_refused(name):
    with pytest.raises(StartupError, match="Use --speculate ngram"):
        load(tiny(name).folder, predictor=True)
