"""What verifying drafts costs one stream: the time of a step with four, over that of a plain step.

    python -m benchmarks.drafts benchmarks/shapes/llama-3.1-8b

Random weights say nothing of how many drafts a real model accepts, so every draft here is wrong, and each
step gives one token. A time runs from one step's token to the next, and so includes the host's work.
"""

import sys
import time
from queue import SimpleQueue
from unittest import mock

from slotline.server.checkpoints.checkpoint import Checkpoint
from slotline.server.engine.options import EngineOptions
from slotline.server.engine.request import Report, Request
from slotline.server.engine.scheduler import drafts
from slotline.server.engine.scheduler.step import Sequence
from slotline.server.engine.startup import build_engine

CONTEXTS, TOKENS = (128, 16_000), 100


def main(shape: str) -> None:
    options = EngineOptions(random_weights=True, speculate="ngram", kv_slots=40_000, max_running=8)
    engine, reports = build_engine(Checkpoint.open(shape, images=False), options), SimpleQueue[Report]()
    engine.start(reports.put)

    def step_ms(context: int, drafted: int) -> float:
        def wrong_guess(sequence: Sequence, most: int) -> list[int]:
            search(sequence, most)  # for its cost
            return [0] * min(most, drafted)

        times, search = [], drafts._continuation
        with mock.patch.multiple(drafts, _continuation=wrong_guess, _MOST_MISSES=0):
            engine.submit(Request([1000 + at % 9000 for at in range(context)], TOKENS + 10))
            while not (report := reports.get()).endings:
                times += [time.perf_counter()] * len(report.tokens)
        return 1e3 * (times[TOKENS + 2] - times[2]) / TOKENS

    print("| Context | Plain step, ms | With four drafts, ms | Ratio |\n|---|---|---|---|")
    for context in CONTEXTS:
        plain, drafted = (min(step_ms(context, count) for _ in range(2)) for count in (0, 4))
        print(f"| {context} | {plain:.2f} | {drafted:.2f} | {drafted / plain:.3f} |", flush=True)
    engine.stop()


if __name__ == "__main__":
    main(sys.argv[1])
