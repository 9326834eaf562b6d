"""Measures the CPU figures of docs/performance.md: `make bench-cpu [ARGS="PART ..."]`.

Slotline is a real `slotline serve` on a loopback port, streaming over gRPC. transformers runs `generate` in
this process, on the same prompts. The two take turns, and every figure is a median unless it says otherwise.
"""

import argparse
import inspect
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import psutil
import torch
import transformers
from slotline.server.app.settings import Settings
from slotline.server.checkpoints.dtypes import choose_dtype

from tests.serving import ENTRY, SMOL, ServerProcess, serve_process

from .perplexity import save_in_four_bits

Prompts = list[list[int]]
Row = tuple[str, str]

PROMPT, ANSWER, SHORT_ANSWER, LONG_PROMPT = 128, 64, 32, 5120
_THREADS_SECONDS = 50
_ALL_THREADS = """
import contextlib, os
from slotline.server import cli
from slotline.server.app.library_defaults import set_library_defaults
set_library_defaults(os.environ)
from slotline.server.engine.runner.threads import Threads
Threads.adapting = lambda self, tokens: contextlib.nullcontext()
cli.main()
"""
_SETTLE_SECONDS = 0.2  # for the other side's threads to stop spinning
_DTYPE = choose_dtype("auto", torch.bfloat16, False, torch.device("cpu"))  # the server's, for these models
# A small model with Qwen3.5's heads, and its three DeltaNet layers in four.
_HYBRID = {
    "vocab_size": 49_152, "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 8,
    "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "linear_num_key_heads": 16,
    "linear_num_value_heads": 16, "tie_word_embeddings": True,
}  # fmt: skip
_QUESTIONS = [
    "Why is the sky blue?",
    "Give me three tips for a first job interview.",
    "Write a short story about a lighthouse keeper.",
    "What should I cook tonight with rice and eggs?",
    "How does a vaccine work?",
    "Plan a weekend in Lisbon for me.",
]
_chance = random.Random(0)


def prompts(count: int, length: int) -> Prompts:
    """New ones each time, so that none finds a cached prefix."""
    return [[_chance.randrange(100, 40_000) for _ in range(length)] for _ in range(count)]


def serve(
    model: str, *flags: object, entry: tuple[str, ...] = ENTRY, **environment: str
) -> AbstractContextManager[ServerProcess]:
    return serve_process(model, "--device", "cpu", *flags, env=environment, entry=entry)


def start(server: ServerProcess, prompt: list[int], new_tokens: int, request_id: str = "") -> Any:
    return server.stream(
        request_id=request_id,
        tokens={"ids": prompt},
        max_new_tokens=new_tokens,
        sampling={"temperature": 0},
        stopping={"ignore_eos": True},
    )


def stream_all(server: ServerProcess, batch: Prompts, new_tokens: int) -> None:
    calls = [start(server, prompt, new_tokens) for prompt in batch]
    with ThreadPoolExecutor(len(calls)) as readers:
        counts = readers.map(lambda call: sum(len(message.token_ids) for message in call), calls)
        assert list(counts) == [new_tokens] * len(batch)


def seconds(work: Callable[..., object], *arguments: object) -> float:
    time.sleep(_SETTLE_SECONDS)
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


@contextmanager
def both_sides(
    name: str = SMOL,
) -> Iterator[Callable[[int, int, int, int], tuple[float, float, list[float]]]]:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=_DTYPE)

    @torch.inference_mode()
    def generate(batch: Prompts, new_tokens: int) -> None:
        ids = torch.tensor(batch)
        options = {"max_new_tokens": new_tokens, "do_sample": False, "eos_token_id": None}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        assert output.shape[1] == ids.shape[1] + new_tokens

    def race(streams: int, length: int, new_tokens: int, rounds: int) -> tuple[float, float, list[float]]:
        """Slotline's seconds, transformers' seconds, and each round's ratio of the first to the second."""
        warm_up = prompts(streams, PROMPT)
        stream_all(server, warm_up, 4)
        generate(warm_up, 4)
        ours, theirs = [], []
        for _ in range(rounds):
            batch = prompts(streams, length)
            ours.append(seconds(stream_all, server, batch, new_tokens))
            theirs.append(seconds(generate, batch, new_tokens))
        return median(ours), median(theirs), [a / b for a, b in zip(ours, theirs, strict=True)]

    with serve(name) as server:
        yield race


def spread(ratios: list[float]) -> str:
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def throughput(streams: int, rounds: int) -> Iterator[Row]:
    with both_sides() as race:
        ours, theirs, ratios = race(streams, PROMPT, ANSWER, rounds)
    tokens, speedups = streams * ANSWER, [1 / ratio for ratio in ratios]
    yield (
        f"Output tokens a second, {streams} at once",
        f"{tokens / ours:.1f}; transformers {tokens / theirs:.1f}; {spread(speedups)}",
    )


def first_token() -> Iterator[Row]:
    with both_sides() as race:
        ours, theirs, ratios = race(1, LONG_PROMPT, 1, 3)
    yield (
        f"Time to first token, {LONG_PROMPT:,} in",
        f"{ours:.1f} s; transformers {theirs:.1f} s; {spread(ratios)}",
    )


def hybrid() -> Iterator[Row]:
    config = transformers.AutoConfig.for_model("qwen3_5_text", **_HYBRID)
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        with both_sides(folder) as race:
            for streams, length, new_tokens in ((1, PROMPT, ANSWER), (8, 16, SHORT_ANSWER), (1, 1024, 1)):
                ours, theirs, ratios = race(streams, length, new_tokens, 3)
                yield (
                    f"A random hybrid: {streams} at once, {length:,} in and {new_tokens} out",
                    f"{ours:.2f} s; transformers {theirs:.2f} s; {spread(ratios)}",
                )


def resident_mib(pid: int) -> int:
    """Of a server and its relay."""
    own = psutil.Process(pid)
    return sum(process.memory_info().rss for process in (own, *own.children())) >> 20


def memory() -> Iterator[Row]:
    for name, flags in (("a small pool", ("--kv-slots", 4096)), ("the default pool", ())):
        with serve(SMOL, *flags) as server:
            idle = resident_mib(server.process.pid)
            stream_all(server, prompts(16, PROMPT), ANSWER)
            used, slots = resident_mib(server.process.pid), server.health().load.total_kv_slots
        yield (
            f"Resident memory, {name} of {slots:,} slots",
            f"{idle} MiB idle; {used} MiB after using {16 * (PROMPT + ANSWER):,}",
        )


def aborts() -> Iterator[Row]:
    def abort_soon(server: ServerProcess, call: Any) -> float:
        call.initial_metadata()
        time.sleep(_chance.uniform(0.2, 0.6))
        began = time.perf_counter()
        server.abort("victim")
        waited = time.perf_counter() - began
        list(call)
        return waited

    for model in (SMOL, Settings.model):
        with serve(model) as server:
            # Each try resumes from the prefix that the last one left, so they cover the whole prompt.
            prompt, waits = prompts(1, LONG_PROMPT)[0], []
            while server.health().load.cached_kv_slots < LONG_PROMPT:
                waits.append(abort_soon(server, start(server, prompt, 1000, "victim")))
        yield (
            f"Abort within a prompt of {LONG_PROMPT:,}, {model.partition('/')[2]}",
            f"{median(waits) * 1000:.0f} ms; the slowest of {len(waits)}, {max(waits) * 1000:.0f} ms",
        )


@contextmanager
def busy_neighbour() -> Iterator[None]:
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        process.kill()
        process.wait()


@contextmanager
def second_server() -> Iterator[None]:
    with serve(SMOL) as server:
        call = start(server, prompts(1, 8)[0], 8000)
        next(call)
        yield
        assert server.health().load.running_requests == 1


def threads(where: str, neighbour: Callable[[], AbstractContextManager[None]]) -> Iterator[Row]:
    """Means, not medians, so that the steps which try another number of threads count too."""
    with (
        serve(SMOL) as adapting,
        serve(SMOL, OMP_NUM_THREADS="1") as one,
        serve(SMOL, entry=("-c", _ALL_THREADS)) as fixed,
    ):
        times: dict[ServerProcess, list[float]] = {adapting: [], one: [], fixed: []}
        for server in times:
            stream_all(server, prompts(1, 8), SHORT_ANSWER)
        with neighbour():
            deadline = time.monotonic() + _THREADS_SECONDS
            while time.monotonic() < deadline:
                for server, taken in times.items():
                    taken.append(
                        seconds(stream_all, server, prompts(1, 8), SHORT_ANSWER) / SHORT_ANSWER * 1000
                    )
    ratios = [a / b for a, b in zip(times[adapting], times[one], strict=True)]
    yield (
        f"A token, {where}",
        f"{mean(times[adapting]):.1f} ms; on one thread {mean(times[one]):.1f}; always on all "
        f"{mean(times[fixed]):.1f}; over one thread's in {len(ratios)} rounds, {spread(ratios)}",
    )


def speculation() -> Iterator[Row]:
    """The same answers from two servers, in turns. A time runs from the call to its end."""
    code = inspect.getsource(spread) + "\n\n" + inspect.getsource(seconds) + "\n\n" + inspect.getsource(start)
    tasks = {
        "editing code": [
            f"Rename `seconds` to `time_of` in this code. Reply with all of the code.\n\n```python\n{code}```"
        ],
        "chat": _QUESTIONS,
    }
    with serve(Settings.model) as plain, serve(Settings.model, "--speculate", "ngram") as drafting:
        for name, questions in tasks.items():
            times, answers = {plain: 0.0, drafting: 0.0}, {}
            usage: Counter[str] = Counter()
            for turn, question in enumerate(questions * (6 // len(questions))):
                chat = {"messages": [{"role": "user", "content": question}]}
                for server in list(times)[:: 1 if turn % 2 else -1]:
                    time.sleep(_SETTLE_SECONDS)
                    began = time.perf_counter()
                    answers[server] = server.generate(chat=chat, max_new_tokens=240, cache_salt=str(turn))
                    times[server] += time.perf_counter() - began
                assert answers[plain].text == answers[drafting].text or torch.float32 != _DTYPE
                usage.update({field.name: value for field, value in answers[drafting].usage.ListFields()})
            yield (
                f"Speed with `--speculate ngram`, {name}",
                f"{times[plain] / times[drafting]:.2f}x; {usage['accepted_draft_tokens']} of "
                f"{usage['draft_tokens']} drafts accepted, in {usage['generated_tokens']} tokens",
            )


def quantized() -> Iterator[Row]:
    """Three servers take turns on the same prompts."""
    with tempfile.TemporaryDirectory() as folder:
        four_bits = save_in_four_bits(Settings.model, "W4A16_ASYM", 64, Path(folder))
        with (
            serve(Settings.model) as plain,
            serve(Settings.model, "--quantize", "int8") as int8,
            serve(four_bits) as int4,
        ):
            servers = {"unquantized": plain, "`--quantize int8`": int8, "four bits in groups of 64": int4}
            rounds = [
                {name: seconds(stream_all, server, [prompt], ANSWER) for name, server in servers.items()}
                for prompt in prompts(10, 16)
            ][1:]  # The first warms them up.
    for name in servers:
        speedups = [times["unquantized"] / times[name] for times in rounds]
        yield (
            f"Output tokens a second, one stream, {name}",
            f"{ANSWER / median(times[name] for times in rounds):.1f}; {spread(speedups)}",
        )


PARTS: dict[str, Callable[[], Iterator[Row]]] = {
    "one_stream": partial(throughput, 1, 15),
    "many_streams": partial(throughput, 16, 5),
    "first_token": first_token,
    "hybrid": hybrid,
    "speculation": speculation,
    "quantized": quantized,
    "memory": memory,
    "aborts": aborts,
    "own_cores": partial(threads, "alone", nullcontext),
    "busy_process": partial(threads, "beside a busy process", busy_neighbour),
    "second_server": partial(threads, "beside a second server", second_server),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(PARTS)}")
    names = parser.parse_args().parts or list(PARTS)
    if unknown := set(names) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    transformers.logging.disable_progress_bar()
    print(
        f"{torch.get_num_threads()} cores, {_DTYPE}, torch {torch.__version__}, "
        f"transformers {transformers.__version__}"
    )
    print("\n| What | Figures |\n|---|---|")
    for name in names:
        for row in PARTS[name]():
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
