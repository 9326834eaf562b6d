"""Compares lm-evaluation-harness's log-likelihoods from /v1/completions with those from transformers.

python -m tests.harness PATH/TO/lm_eval
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.serving import SMOL, serve_process

TOLERANCE = 2e-4  # on a sum of float32 logprobs


def evaluate(program, backend, arguments):
    """Each choice's log-likelihood, and whether it is the greedy continuation, in the task's order."""
    with tempfile.TemporaryDirectory() as output:
        command = [program, "--model", backend, "--model_args", arguments, "--device", "cpu"]
        command += ["--tasks", "slotline_questions", "--include_path", ".", "--batch_size", "8"]
        command += ["--log_samples", "--output_path", output]
        subprocess.run(command, cwd=Path(__file__).parent, check=True)
        [log] = Path(output).rglob("samples_*.jsonl")
        samples = [json.loads(line) for line in log.read_bytes().splitlines()]
    samples.sort(key=lambda sample: sample["doc_id"])
    return [(float(score), greedy == "True") for s in samples for score, greedy in s["filtered_resps"]]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.harness", description=__doc__.splitlines()[0])
    parser.add_argument("lm_eval", help="the program, from an environment that has lm-eval[api,hf]")
    parser.add_argument("--model", default=SMOL, help="a hub name, or a folder's absolute path")
    options = parser.parse_args()
    if not (found := shutil.which(options.lm_eval)):
        parser.error(f"{options.lm_eval} is not a program")
    program, model = Path(found).absolute(), options.model

    flags = ("--device", "cpu", "--dtype", "float32", "--kv-slots", 4096, "--served-name", model)
    with serve_process(model, *flags, "--http", "127.0.0.1:0") as server:
        url = f"http://{server.http}/v1/completions"
        served = evaluate(program, "local-completions", f"model={model},base_url={url}")
    direct = evaluate(program, "hf", f"pretrained={model},dtype=float32")

    pairs = list(zip(served, direct, strict=True))
    differences = [abs(ours - theirs) for (ours, _), (theirs, _) in pairs]
    disputed = sum(ours != theirs for (_, ours), (_, theirs) in pairs)
    print(f"{len(pairs)} log-likelihoods differ by at most {max(differences):.2g}; the limit is {TOLERANCE}.")
    print(f"{sum(greedy for _, greedy in direct)} continuations are greedy; the two disagree on {disputed}.")
    return 0 if all(difference <= TOLERANCE for difference in differences) and not disputed else 1


if __name__ == "__main__":
    sys.exit(main())
