"""Loads and runs a model without a server, for tests of loading."""

import json
import shutil

import torch
from slotline.server.checkpoints.checkpoint import Checkpoint
from slotline.server.checkpoints.model_loader import load_model
from slotline.server.engine.cache.cache import Cache
from slotline.server.engine.cache.pools import PoolSizes
from slotline.server.engine.request import Request
from slotline.server.engine.runner.batch import lay_out
from slotline.server.engine.runner.rows import Rows
from slotline.server.engine.runner.worker import Worker
from slotline.server.engine.scheduler.step import Chunk, Sequence, Step
from slotline.server.kernels import reference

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
    memory, length = model.memory, len(prompt) + len(answer) + 1
    sizes = PoolSizes(length, length + memory.window, states=2)
    rows = Rows(memory.tables, 1, length, 0, torch.device("cpu"))
    worker = Worker(model, reference, rows, length, model.dtype)
    worker.allocate(sizes)
    poison(worker)

    sequence = Sequence.of(Request(prompt, 1), 0, memory)
    sequence.tokens.extend(answer[:-1])
    sequence.row, sequence.known = 0, len(sequence.tokens)
    cache = Cache(memory, sizes, length, prefix_cache=False)
    assert cache.match(sequence, 0)
    cache.start(sequence)
    chunk = Chunk(sequence, 0, cache.reserve(sequence, length))
    worker.load(lay_out(Step([], [chunk], admitted=[Chunk(sequence, 0, 0)]), memory)[1])
    worker.run()
    return worker.hidden[: chunk.end - sequence.encoded]


def poison(worker):
    """So that reading what was never written shows."""
    for layer in worker.tensors:
        for tensor in layer:
            tensor.fill_(torch.nan)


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
