"""Models that nearly fill an 80 GB card get useful pools by default. Meta tensors stand in for the card."""

from pathlib import Path

import pytest
import torch
from slotline.server.checkpoints.checkpoint import Checkpoint
from slotline.server.checkpoints.sources import Placeholders
from slotline.server.checkpoints.weights import LoadedWeights, Recipe
from slotline.server.engine.options import EngineOptions
from slotline.server.engine.runner import sizing
from slotline.server.engine.runner.rows import Rows
from slotline.server.engine.runner.worker import Worker
from slotline.server.kernels import reference
from slotline.server.models.decoder import Decoder

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
GIB, STEP_TOKENS = 1 << 30, 8192
FREE = 78 * GIB
OTHER = 4 * GIB  # RoPE tables, a step's temporaries, graphs and logprobs


@pytest.mark.parametrize(
    ("shape", "rows", "slots", "windows"),
    [
        ("gemma-4-31b", 256, 90_000, 8),
        ("gpt-oss-120b", 256, 131_072, 256),
        ("qwen3-30b-a3b", 1024, 150_000, 0),
    ],
)
def test_default_pools(shape, rows, slots, windows):
    checkpoint = Checkpoint.open(str(SHAPES / shape))
    spec, source = checkpoint.spec, Placeholders(checkpoint.format)
    weights = LoadedWeights(source, Recipe(spec, checkpoint.tensor_names, reference, torch.bfloat16))
    model, free = Decoder(spec, weights, spec.context_length), FREE - source.bytes
    assert sizing.default_rows(model, torch.device("cuda"), FREE, free) == rows

    state = Rows(model.memory.tables, rows, spec.context_length + 1, spec.vocab_size, source.device)
    worker = Worker(model, reference, state, STEP_TOKENS, model.dtype)
    free -= sum(tensor.nbytes for tensor in vars(state.state).values())
    sizes = sizing.size_pools(worker, EngineOptions(memory_fraction=0.97), free, OTHER)
    assert sizes.slots >= slots
    assert sizes.window_slots >= max(windows * model.memory.window, STEP_TOKENS if windows else 0)
