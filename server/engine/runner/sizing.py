"""Shares the memory that is left after loading among the pools."""

import torch

from ...errors import StartupError
from ...models.interface import Model
from ..cache.pools import PoolSizes
from ..options import EngineOptions
from .worker import Worker

_GIB = 1 << 30
# Windows and states bound how many requests run, and KV slots how long they grow. Past this share, the
# former would take away most of what a model gains by not keeping every token.
_MOST_FOR_WINDOWS_AND_STATES = 0.49
_MOST_FOR_ROWS = 0.1
_FOR_EACH_ROW = 3  # its own window or state, and two snapshots


def default_rows(model: Model, device: torch.device, free_before: int, free_after: int) -> int:
    """A row can take megabytes, which a card with little to spare would rather spend on slots."""
    if device.type != "cuda":
        return 64
    # Its slot tables, and its logits, history and bias.
    row_bytes = 4 * model.memory.tables * model.dimensions.context_length + 10 * model.dimensions.vocab_size
    counts = (1024, 512) if free_before > 32 * _GIB else ()
    return next((count for count in counts if count * row_bytes <= _MOST_FOR_ROWS * free_after), 256)


def size_pools(
    worker: Worker, options: EngineOptions, free: int, working_bytes: int, least_chunk: int = 0
) -> PoolSizes:
    device, unit, memory = worker.device, worker.slot_bytes, worker.model.memory
    _, rows, context = worker.rows.state.tables.shape
    spare = max(0, free - working_bytes)
    # A CPU shares its memory with everything else on the machine.
    budget = spare * (options.memory_fraction or (0.97 if device.type == "cuda" else 0.3))

    window_slots = _FOR_EACH_ROW * rows * memory.window + len(worker.hidden) if memory.window else 0
    states = _FOR_EACH_ROW * rows if memory.has_states else 0
    if wanted := window_slots * unit.window_slots + states * unit.states:
        allowed = _MOST_FOR_WINDOWS_AND_STATES * budget
        if (
            options.kv_slots is not None
        ):  # They take what a small KV pool leaves, and give way to a large one.
            chosen = options.kv_slots * unit.slots
            allowed = max(budget - chosen, min(allowed, spare - chosen))
        share = min(1, allowed / wanted)
        # At least what one request needs to make headway.
        window_slots = max(int(share * window_slots), 2 * memory.window + least_chunk * bool(memory.window))
        states = max(int(share * states), 2 * memory.has_states)
    taken = window_slots * unit.window_slots + states * unit.states

    if options.kv_slots is not None:
        fitting = max(0, spare - taken) // unit.slots
        if options.kv_slots > fitting:
            raise StartupError(
                f"--kv-slots {options.kv_slots} needs {options.kv_slots * unit.slots / _GIB:.1f} GiB, and "
                f"{device} has {fitting * unit.slots / _GIB:.1f} GiB to spare. At most {fitting} slots fit."
            )
        return PoolSizes(options.kv_slots, window_slots, states)
    slots = int(budget - taken) // unit.slots
    if slots < 16:
        raise StartupError(
            f"{device} has {free / _GIB:.1f} GiB free after loading the weights, and a step needs "
            f"{(working_bytes + taken) / _GIB:.1f} GiB, which leaves no room for KV slots. Free some memory, "
            "use a smaller model, or lower --step-tokens and --max-running."
        )
    useful = 4 * len(worker.hidden) if memory.bidirectional else rows * context  # Those are held for a step.
    return PoolSizes(min(slots, useful), window_slots, states)


def describe(sizes: PoolSizes, slot_bytes: PoolSizes) -> str:
    pools = zip(("KV slots", "window slots", "states"), sizes, slot_bytes, strict=True)
    return ", ".join(
        f"{count:,} {name} ({count * each / _GIB:.1f} GiB)" for name, count, each in pools if count
    )
