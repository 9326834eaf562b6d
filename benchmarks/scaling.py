"""What each kind of input costs the server at a usual size, and at ten times that.

    python -m benchmarks.scaling [WORD ...]

Time is the CPU's, over all the server's threads, and memory is the rise of its resident peak. Prompts are cut
to 8 tokens once they are tokenized, so that the model's own work does not hide the rest. It exits with 1 if
either cost grows over twenty times.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from slotline.v1 import tokenizer_pb2

from tests import rough
from tests.rough import CHAT, HEALTHZ, TEXT
from tests.serving import PATIENCE
from tests.soak import model
from tests.watched import AUTHORIZED, serve_watched

GROWTH = 20
SECONDS = 0.3  # of CPU time for each figure, which the system counts in steps of 0.01
NOISE_MIB = 1  # a smaller rise says little
HELLO = [{"role": "user", "content": "Hello"}]


def inputs(server):
    """Each one's name, its usual size, and a function that sends one of a given size."""

    def rpc(**fields):
        fields = {"max_new_tokens": 1, "keep_last_prompt_tokens": 8} | fields
        rough.submit(server, **fields).result()

    def http(path, **body):
        status, answer = rough.post(server, path, **{"max_tokens": 1, "truncate_prompt_tokens": 8} | body)
        assert status == 200, answer

    def headers(n):
        assert rough.exchange(server, HEALTHZ + (b"X: %b\r\n" % (b"a" * 100)) * n + b"\r\n")[0] == 200

    def detokenize(n):
        request = tokenizer_pb2.DetokenizeRequest(token_ids=[70] * n)
        server.tokenizer.Detokenize(request, PATIENCE, AUTHORIZED)

    def words(n):
        return [f"word{index}" for index in range(n)]

    def schema(n):
        return {"type": "object", "properties": {name: {"type": "string"} for name in words(n)}}

    def turns(n):
        return [{"role": ("user", "assistant")[i % 2], "content": "Some words. " * 20} for i in range(n + 1)]

    def tools(n):
        return [{"function": {"name": name, "parameters": schema(10)}} for name in words(n)]

    def history(n):
        call = {"id": "a", "function": {"name": "word0", "arguments": '{"word0": "a"}'}}
        pair = [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": "b"},
        ]
        return HELLO + pair * n

    def constrained(**constraint):
        rpc(prompt="a", constraint=constraint)

    long = {"prompt": "a", "ignore_eos": True}
    return [
        ("a prompt's bytes, gRPC", 100_000, lambda n: rpc(prompt="word " * (n // 5))),
        ("a prompt's bytes, HTTP", 100_000, lambda n: http(TEXT, prompt="word " * (n // 5))),
        ("a prompt's ids, gRPC", 30_000, lambda n: rpc(tokens={"ids": [300] * n})),
        ("a prompt's ids, HTTP", 30_000, lambda n: http(TEXT, prompt=[300] * n)),
        ("ids to detokenize", 30_000, detokenize),
        ("messages, gRPC", 200, lambda n: rpc(chat={"messages": turns(n)})),
        ("messages, HTTP", 200, lambda n: http(CHAT, messages=turns(n))),
        (
            "markup in a message",
            1000,
            lambda n: http(CHAT, messages=[{"role": "user", "content": "<|end|>" * n}]),
        ),
        ("tools", 12, lambda n: http(CHAT, messages=HELLO, tools=tools(n))),
        (
            "tools, one required",
            12,
            lambda n: http(CHAT, messages=HELLO, tools=tools(n), tool_choice="required"),
        ),
        ("earlier calls", 100, lambda n: http(CHAT, messages=history(n), tools=tools(1))),
        (
            "template arguments",
            400,
            lambda n: http(CHAT, messages=HELLO, chat_template_kwargs={"notes": words(n)}),
        ),
        ("a schema's properties", 30, lambda n: constrained(json_schema=json.dumps(schema(n)))),
        ("a regex's branches", 100, lambda n: constrained(regex="|".join(words(n)))),
        ("a constraint's choices", 400, lambda n: constrained(choices={"options": words(n)})),
        ("a grammar's rules", 100, lambda n: constrained(lark_grammar=lark(words(n)))),
        ("stop strings", 6, lambda n: http(TEXT, **long, max_tokens=50, stop=words(n))),
        ("biases", 50, lambda n: http(TEXT, prompt="a", logit_bias=dict.fromkeys(range(n), 1))),
        ("n", 16, lambda n: http(TEXT, prompt="a", n=n)),
        ("prompts in a batch", 16, lambda n: http(TEXT, prompt=words(n))),
        ("an answer's tokens, with logprobs", 100, lambda n: http(TEXT, **long, max_tokens=n, logprobs=20)),
        ("headers", 20, headers),
    ]


def lark(names):
    return "\n".join([f"start: {' | '.join(names)}", *(f'{name}: "{name}"' for name in names)])


def measure(server, send, size):
    """Milliseconds and MiB."""
    send(size)  # A new grammar has its trial, in another process.
    with server.peak() as peak:
        send(size)
    count, before = 0, server.cpu_seconds()
    while (seconds := server.cpu_seconds() - before) < SECONDS:
        send(size)
        count += 1
    return 1000 * seconds / count, max(peak.mib, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="runs only the rows whose names have one of these")
    words, steep = parser.parse_args().words or [""], []
    with (
        tempfile.TemporaryDirectory() as folder,
        serve_watched(
            model.save(Path(folder), context=8192),
            *("--device", "cpu", "--kv-slots", 16384),
            env={"OMP_NUM_THREADS": "1"},
        ) as server,
    ):
        print("| Input | Usual size | ms | At ten times | MiB | At ten times |\n|---|---|---|---|---|---|")
        for name, size, send in inputs(server):
            if any(word in name for word in words):
                (ms, mib), (more_ms, more_mib) = measure(server, send, size), measure(server, send, 10 * size)
                print(
                    f"| {name} | {size:,} | {ms:.1f} | {more_ms:.1f} | {mib:.1f} | {more_mib:.1f} |",
                    flush=True,
                )
                if more_ms > GROWTH * ms or more_mib > GROWTH * max(mib, NOISE_MIB):
                    steep.append(name)
    print(f"Grew over {GROWTH} times: {'; '.join(steep) or 'nothing'}")
    sys.exit(bool(steep))


if __name__ == "__main__":
    main()
