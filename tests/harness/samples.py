"""Validates a real model's hot samples against the dozen schemas, through OpenAI's client.

python -m tests.harness.samples
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic
from slotline.v1.tokenizer_pb2 import TokenizeRequest

from tests.schemas import MODELS
from tests.serving import SMOL, serve_process

SAMPLES = 200
TEMPERATURE = 1.5
MAX_TOKENS = 512
# Left alone at this temperature, a small model may never close a string, a list or an object.
CLOSERS, BIAS = ('"', "]", "}"), 6


def sample(client, seed, bias):
    """Returns the answer's length in tokens, and what is wrong with it, if anything."""
    model = MODELS[seed % len(MODELS)]
    schema = model.model_json_schema()
    completion = client.chat.completions.create(
        model="",
        messages=[{"role": "user", "content": f"Make up a {model.__name__}, as JSON."}],
        response_format={"type": "json_schema", "json_schema": {"name": model.__name__, "schema": schema}},
        temperature=TEMPERATURE,
        seed=seed,
        max_tokens=MAX_TOKENS,
        logit_bias=bias,
    )
    choice, tokens = completion.choices[0], completion.usage.completion_tokens
    if choice.finish_reason != "stop":
        return tokens, f"its finish reason is {choice.finish_reason}"
    try:
        model.model_validate_json(choice.message.content)
        value = json.loads(choice.message.content)
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
    except (pydantic.ValidationError, jsonschema.ValidationError) as error:
        return tokens, str(error)
    return tokens, None


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.harness.samples", description=__doc__.splitlines()[0]
    )
    parser.add_argument("--model", default=SMOL, help="a hub name, or a folder")
    flags = ("--device", "cpu", "--dtype", "float32", "--kv-slots", 32768, "--http", "127.0.0.1:0")
    with serve_process(parser.parse_args().model, *flags) as server:
        closers = [server.tokenizer.Tokenize(TokenizeRequest(prompt=text)).token_ids[-1] for text in CLOSERS]
        bias = dict.fromkeys(map(str, closers), BIAS)
        transport = openai.DefaultHttpxClient(trust_env=False)
        url = f"http://{server.http}/v1"
        client = openai.OpenAI(base_url=url, api_key="none", timeout=None, http_client=transport)
        with client, ThreadPoolExecutor(SAMPLES) as pool:
            results = list(pool.map(lambda seed: sample(client, seed, bias), range(SAMPLES)))

    problems = [f"Seed {seed}: {problem}" for seed, (_, problem) in enumerate(results) if problem]
    lengths = [tokens for tokens, _ in results]
    print(*problems, f"{SAMPLES - len(problems)} of {SAMPLES} samples are valid.", sep="\n")
    print(f"They have {sum(lengths)} tokens; the longest has {max(lengths)}.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
