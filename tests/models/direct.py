"""Loads and runs a model without a server, for tests of loading."""

import json
import shutil

import numpy as np
import torch
from slotline.server.checkpoints.checkpoint import Checkpoint
from slotline.server.checkpoints.model_loader import load_model
from slotline.server.kernels import reference
from slotline.server.kernels.interface import Spans
from slotline.server.models.interface import Batch, EncoderDecoder

PROMPT = torch.randint(3, 500, (40,), generator=torch.Generator().manual_seed(0)).tolist()
ANSWER = PROMPT[:9:-1]


def load(source, *, kernels=reference, dtype="float32", free_bytes=2**40, **options):
    checkpoint = source if isinstance(source, Checkpoint) else Checkpoint.open(str(source), None)
    return load_model(checkpoint, kernels, torch.device("cpu"), free_bytes, dtype=dtype, **options)


@torch.inference_mode()
def logprobs(model, prompt=PROMPT, answer=ANSWER):
    """The same rows as `Tiny.logprobs`."""
    hidden = forward(model, prompt, answer)
    logits = model.logits(hidden, hidden.new_empty(len(hidden), model.dimensions.vocab_size))
    return logits.float().log_softmax(-1)


@torch.inference_mode()
def forward(model, prompt=PROMPT, answer=ANSWER):
    size, seq2seq = model.dimensions, isinstance(model, EncoderDecoder)
    tokens = torch.tensor(
        [*prompt, *[model.start_token for _ in range(seq2seq)], *answer[:-1]], dtype=torch.int32
    )
    places = torch.arange(len(tokens), dtype=torch.int32)  # a token's position is also its slot
    shape = (size.layers, 2, len(tokens), size.heads.kv, size.heads.size)
    cache = torch.full(shape, torch.nan, dtype=model.dtype)

    def plan(queries, keys, causal):
        spans = Spans(*np.array([[0], [len(queries)], [keys[0]], [keys[-1] + 1]], dtype=np.int32))
        packed = torch.from_numpy(reference.pack_spans(spans, size.heads, len(queries)))
        return reference.plan_attention(packed, places[None], queries, size.heads, causal)

    own, cross = places, None
    if seq2seq:
        read, own = places[: len(prompt)], places[len(prompt) :]
        model.encode(Batch(tokens[read], read, read, plan(read, read, causal=False)), cache)
        cross = plan(own, read, causal=False)
    return model.forward(Batch(tokens[own], own, own, plan(own, own, causal=True), cross), cache)


def assert_matches(model, reference):
    torch.testing.assert_close(logprobs(model), reference.logprobs(PROMPT, ANSWER), atol=1e-4, rtol=0)


def edited_copy(source, folder, drop=(), **settings):
    """A copy of a checkpoint with changes to its config.json."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if k not in drop} | settings)
    )
    return folder
