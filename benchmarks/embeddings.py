"""Embeds 1,000 texts of mixed length through gRPC, in turns with sentence-transformers in this process.

    python -m benchmarks.embeddings [MODEL] [--tokenizer NAME]

With --tokenizer, MODEL is a shape such as benchmarks/shapes/bert-base, and gets random weights. Both sides
use their defaults. On a GPU, sentence-transformers also runs in float16.
"""

import argparse
import random
import tempfile
import time
from functools import partial
from statistics import median

import torch
import transformers
from sentence_transformers import SentenceTransformer
from slotline.client import Client

from tests.serving import serve_process

TEXTS, ROUNDS = 1000, 3


def race(model: str) -> None:
    theirs = SentenceTransformer(model)
    words = sorted(word for word in theirs.tokenizer.get_vocab() if word.isalpha() and word.isascii())
    chance = random.Random(0)
    with serve_process(model) as server, Client(server.target) as client:
        sides = {"Slotline": partial(client.embed, truncate=True), "sentence-transformers": theirs.encode}
        if torch.cuda.is_available():
            sides["sentence-transformers, float16"] = SentenceTransformer(model).half().encode
        times: dict[str, list[float]] = {name: [] for name in sides}
        for count in (64, *[TEXTS] * ROUNDS):  # The first warms up.
            lengths = [min(250, 3 + int(chance.lognormvariate(4, 0.9))) for _ in range(count)]
            texts = [" ".join(chance.choices(words, k=length)) for length in lengths]
            for name, embed in sides.items():
                began = time.perf_counter()
                embed(texts)
                times[name].append(time.perf_counter() - began)
        info = client.health().model
    print(f"{TEXTS} texts of {sum(lengths)} words, with Slotline in {info.dtype} on {info.device}")
    for name, seconds in times.items():
        print(f"{name}: {median(seconds[1:]):.3f} s ({min(seconds[1:]):.3f} to {max(seconds[1:]):.3f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--tokenizer")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if options.tokenizer is None:
        return race(options.model)
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.AutoConfig.from_pretrained(options.model)
        transformers.AutoModel.from_config(config).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(options.tokenizer).save_pretrained(folder)
        race(folder)


if __name__ == "__main__":
    main()
