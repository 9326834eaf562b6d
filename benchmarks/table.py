"""Measures the figures of docs/performance.md: `make bench [ARGS="--tokenizer NAME SERVER ..."]`.

Each server is a real `slotline serve` with random weights, on a loopback port. For a shape with experts,
experts.py tells how many of them a step reads.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from slotline.client import Client
from slotline.client._bench.workloads import built_in, random_ids

from tests.models import seeing
from tests.serving import serve_process
from tests.telemetry.collector import Collector

from . import chart

Row = dict[str, Any]

SHAPES = Path(__file__).with_name("shapes")
BASE = "llama-3.1-8b"
# The arguments of `slotline bench`, for the runs that are more than a workload's name.
URGENT = "chat, beside a higher priority"
ADAPTED, IMAGE = "steady, eight adapters", "an image"
VARIANTS = {
    ADAPTED: "{folder}/adapted.jsonl --concurrency 64",
    URGENT: "chat",
    "chat, sampled": "chat --temperature 0.8 --top-p 0.9",
    "steady, aborts": "steady --abort-every 0.05 --requests 160",
    "steady, a tenth constrained": "{folder}/constrained.jsonl --concurrency 64",
}
SERVERS = {
    BASE: [
        "single",
        "chat",
        "steady",
        "long",
        "prefix",
        "few",
        "agent",
        "chat, sampled",
        "steady, aborts",
        URGENT,
    ],
    "llama-3.2-1b": ["single", "chat", "steady"],
    "qwen3-30b-a3b": ["single", "few", "steady", "agent"],
    "qwen3.5-9b": ["single", "few", "steady", "agent", "chat", IMAGE],
    "qwen3.5-35b-a3b": ["single"],
    "gpt-oss-20b": ["single", "few", "steady"],
    "gemma-4-26b-a4b": ["single"],
    "glm-4.7-flash": ["single"],
    "llama-3.1-8b-w4a16": ["single", "few", "steady", "chat"],
    "qwen3-32b-fp8": ["single", "few"],
    "int8": ["single", "chat"],
    "fp8": ["single", "chat"],
    "fp8-cache": ["chat"],
    "ngram": ["chat"],
    "lora": [ADAPTED],
    "traced": ["chat"],
    "text": ["chat", "steady", "steady, a tenth constrained"],
    "mtp": ["single", "steady", "chat"],
    "llama-2-7b": ["single", "chat"],
    "gpt-oss-120b": ["single"],
    "gemma-4-31b": ["single"],
    "qwen2.5-7b": ["single"],
    "gemma-2-9b": ["single"],
    "pythia-6.9b": ["single"],
}
# A server that is not named after a shape has the base shape, unless it needs another.
OTHER_SHAPES = {"mtp": "qwen3.5-9b"}
FLAGS = {
    "fp8": ["--quantize", "fp8"],
    "int8": ["--quantize", "int8"],
    "ngram": ["--speculate", "ngram"],
    "mtp": ["--speculate", "mtp"],
    "fp8-cache": ["--quantize", "fp8", "--kv-dtype", "fp8"],
}
# So many items that an answer cannot end before its length limit.
SCHEMA = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 40},
            "age": {"type": "integer", "minimum": 0, "maximum": 120},
            "role": {"enum": ["owner", "editor", "viewer"]},
        },
        "required": ["name", "age", "role"],
        "additionalProperties": False,
    },
}


def measure(name: str, folder: Path, flags: list[str], environment: dict[str, str]) -> Iterator[Row]:
    shape = name if (SHAPES / name).exists() else OTHER_SHAPES.get(name, BASE)
    environment = environment | {"TRITON_CACHE_DIR": str(folder / "kernels" / shape)}  # empty at first
    starts = {"cold start": [], "warm start": SERVERS[name]} if name == BASE else {"start": SERVERS[name]}
    if URGENT in SERVERS[name]:
        (folder / "keys").write_text("batch\nurgent\n")
        flags = [*flags, "--api-key-file", str(folder / "keys")]
    if ADAPTED in SERVERS[name]:
        flags = [*flags, "--lora-dir", str(save_adapters(folder))]
    if IMAGE in SERVERS[name]:
        seeing.save_tokenizer(folder / "words", seeing.QWEN_NAMES, seeing.QWEN_IMAGE)
        flags = [*flags, "--tokenizer", str(folder / "words")]
    for start, runs in starts.items():
        began = time.monotonic()
        with serve_process(SHAPES / shape, "--random-weights", *flags, env=environment) as server:
            seconds, slots = round(time.monotonic() - began, 1), server.health().load.total_kv_slots
            yield {"server": name, "run": start, "seconds": seconds, "kv_slots": slots}
            for run in runs:
                if run == IMAGE:
                    yield {"server": name, "run": run, **time_images(server.target)}
                    continue
                arguments = VARIANTS.get(run, run).format(folder=folder).split()
                command = [sys.executable, "-m", "slotline.server", "bench", *arguments, "--json"]
                command += ["--target", server.target, "--api-key", "batch"]
                with ThreadPoolExecutor(1) as pool:
                    printed = pool.submit(subprocess.check_output, command)
                    urgent = time_first_tokens(server.target, printed.done) if run == URGENT else {}
                figures = json.loads(printed.result()) | urgent
                del figures["model"], figures["workload"]
                yield {"server": name, "run": run, **figures}


def save_adapters(folder: Path) -> Path:
    """Eight of rank 16 on every matrix, and `steady` with each request for one of them."""
    config = json.loads((SHAPES / BASE / "config.json").read_text())
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {f"self_attn.{name}": (hidden, keys if name in "kv" else hidden) for name in "qkvo"}
    shapes |= {"mlp.gate": (hidden, inner), "mlp.up": (hidden, inner), "mlp.down": (inner, hidden)}
    for number in range(8):
        (own := folder / "adapters" / f"a{number}").mkdir(parents=True)
        tensors = {
            f"base_model.model.model.layers.{layer}.{name}_proj.lora_{half}.weight": torch.randn(shape) * 0.02
            for layer in range(config["num_hidden_layers"])
            for name, (depth, height) in shapes.items()
            for half, shape in (("A", (16, depth)), ("B", (height, 16)))
        }
        save_file(tensors, own / "adapter_model.safetensors")
        (own / "adapter_config.json").write_text(json.dumps({"r": 16, "lora_alpha": 16}))
    with (folder / "adapted.jsonl").open("w") as file:
        for number, request in enumerate(built_in("steady", 32000, "adapted").requests):
            line = {"token_ids": list(request.tokens.ids), "max_new_tokens": request.max_new_tokens}
            print(json.dumps(line | {"model": f"a{number % 8}"}), file=file)
    return folder / "adapters"


def time_images(target: str) -> Row:
    """From sending a new JPEG of 1024 by 1024 pixels to its first token. The first is not counted."""
    waits = []
    with Client(target) as client:
        for seed in range(8):
            data = seeing.encoded(seeing.noise(seed, 256, 256).resize((1024, 1024)), "JPEG", quality=90)
            began = time.monotonic()
            answer = client.generate(
                [{"role": "user", "parts": [{"image": {"data": data}}]}], max_new_tokens=1
            )
            waits.append(round(1e3 * (time.monotonic() - began), 1))
    return {
        "ttft_p50_ms": float(np.median(waits[1:])),
        "first_ms": waits[0],
        "prompt_tokens": answer.usage.prompt_tokens,
    }


def time_first_tokens(target: str, done: Callable[[], bool]) -> Row:
    """Of another caller's single stream, at a higher priority, for as long as the server is busy.

    It pauses between its requests, because steps are short while it runs, and it must meet the long ones.
    """
    chance, waits = random.Random(0), []
    with Client(target, api_key="urgent") as client:
        while not done():
            time.sleep(chance.uniform(0, 0.1))
            if (health := client.health()).load.running_requests:
                prompt, began = random_ids(chance, health.model.vocab_size, 128), time.monotonic()
                with client.stream(prompt, priority=1, max_new_tokens=4, ignore_eos=True) as stream:
                    next(stream)
                    waits.append(1e3 * (time.monotonic() - began))
                    list(stream)
    figures = {f"urgent_ttft_p{rank}_ms": round(float(np.percentile(waits, rank)), 1) for rank in (50, 99)}
    return figures | {"urgent_ttft_max_ms": round(max(waits), 1), "urgent_requests": len(waits)}


def measure_all(names: list[str], tokenizer: str | None, folder: Path) -> Iterator[Row]:
    with (folder / "constrained.jsonl").open("w") as file:
        for number, request in enumerate(built_in("steady", 32000, "constrained").requests):
            line = {"token_ids": list(request.tokens.ids), "max_new_tokens": request.max_new_tokens}
            print(json.dumps(line | ({} if number % 10 else {"json_schema": SCHEMA})), file=file)
    for name in names:
        if name == "traced":
            with closing(Collector("grpc")) as collector:
                endpoint = "OTEL_EXPORTER_OTLP_ENDPOINT"
                yield from measure(name, folder, [], {endpoint: collector.env[endpoint]})
                yield {"server": name, "run": "collector", "spans": len(collector.spans())}
        elif name != "text":
            yield from measure(name, folder, FLAGS.get(name, []), {})
        elif tokenizer:
            yield from measure(name, folder, ["--tokenizer", tokenizer], {})
        else:
            print("Leaving out `text`, which needs --tokenizer", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="*", metavar="SERVER", help=f"default: {' '.join(SERVERS)}")
    parser.add_argument("--tokenizer", help="Llama 3's, as a hub name or a folder")
    parser.add_argument(
        "--out", type=Path, default=Path("build/bench"), help="for figures.jsonl and chart.svg"
    )
    options = parser.parse_args()
    if unknown := set(options.servers) - set(SERVERS):
        parser.error(f"no such server: {', '.join(unknown)}")
    options.out.mkdir(parents=True, exist_ok=True)

    rows = []
    columns = (
        "output_tok_s",
        "ttft_p50_ms",
        "tpot_p50_ms",
        "gap_p99_ms",
        "abort_p99_ms",
        "urgent_ttft_p99_ms",
        "seconds",
        "kv_slots",
    )
    print("| server | run |", " | ".join(columns), "|\n" + "|---" * (2 + len(columns)) + "|")
    with tempfile.TemporaryDirectory() as folder, (options.out / "figures.jsonl").open("w") as file:
        for row in measure_all(options.servers or list(SERVERS), options.tokenizer, Path(folder)):
            rows.append(row)
            print(json.dumps(row), file=file, flush=True)
            cells = [f"{row[column]:,}" if column in row else "" for column in columns]
            print("|", " | ".join([row["server"], row["run"], *cells]), "|", flush=True)
    (options.out / "chart.svg").write_text(chart.draw(rows))


if __name__ == "__main__":
    main()
