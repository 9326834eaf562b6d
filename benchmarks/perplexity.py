"""Measures what quantization costs a model's perplexity: `python -m benchmarks.perplexity [--text FILE]`.

A real server scores the text's first windows on the CPU, in float32, so that only quantization rounds.
With --four-bits, the compressed-tensors library first writes checkpoints of the model in four bits.
"""

import argparse
import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

from slotline.client import Client
from slotline.server.app.settings import Settings
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.checkpoints.by_maker import save_compressed
from tests.serving import serve_process

WINDOW = 1024
FLAGS = ("", "--quantize int8", "--quantize fp8", "--kv-dtype fp8", "--quantize fp8 --kv-dtype fp8")
# The library's presets, with a group size that divides SmolLM2's widths where theirs does not.
FOUR_BITS = {"W4A16_ASYM": 32, "NVFP4A16": None}


def perplexity(model: str, flags: str, text: str, windows: int) -> float:
    sizes = ("--kv-slots", 2 * WINDOW, "--step-tokens", WINDOW)
    with (
        serve_process(model, "--device", "cpu", "--dtype", "float32", *sizes, *flags.split()) as server,
        Client(server.target) as client,
    ):
        ids = client.tokenize(text[: windows * WINDOW * 16]).token_ids
        if len(ids) < windows * WINDOW:
            raise SystemExit(f"The text has {len(ids):,} tokens, too few for {windows} windows of {WINDOW:,}")
        scored = [
            client.generate(ids[at : at + WINDOW], max_new_tokens=0, prompt_logprobs=True)
            for at in range(0, windows * WINDOW, WINDOW)
        ]
    return math.exp(-fmean(token.logprob for window in scored for token in window.prompt_logprobs))


def save_in_four_bits(model: str, preset: str, group: int | None, folder: Path) -> str:
    save_compressed(AutoModelForCausalLM.from_pretrained(model), preset, folder, group)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=Settings.model)
    parser.add_argument("--text", type=Path, help="default: the language reference that ships with Python")
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW:,} tokens each")
    parser.add_argument("--four-bits", action="store_true", help="in place of the flags for eight bits")
    options = parser.parse_args()
    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    print("| Quantization | Perplexity | Change |\n|---|--:|--:|")
    found: list[float] = []
    for name in ("", *FOUR_BITS) if options.four_bits else FLAGS:
        with tempfile.TemporaryDirectory() as folder:
            model, flags = options.model, name
            if name in FOUR_BITS:
                model, flags = save_in_four_bits(model, name, FOUR_BITS[name], Path(folder)), ""
            found.append(perplexity(model, flags, text, options.windows))
        print(f"| {name or 'none'} | {found[-1]:.3f} | {found[-1] / found[0] - 1:+.2%} |", flush=True)


if __name__ == "__main__":
    main()
