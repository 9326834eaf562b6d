"""For how long each kind of rough call stalls a quiet stream.

    python -m benchmarks.stalls [WORD ...]

The quiet stream runs in a process of its own, on a model so small that a token takes about a millisecond.
A row is the longest gap between its messages while those calls were made. It exits with 1 if one passes
100 ms. The first row, with no other caller, is the machine's own noise.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

from slotline.v1 import inference_pb2 as pb

from tests import rough
from tests.rough import CHAT, HEALTHZ, TEXT
from tests.serving import PATIENCE, Connection
from tests.soak import model
from tests.watched import AUTHORIZED, serve_watched

LIMIT_MS = 100
HELLO = [{"role": "user", "content": "Hello"}]


def kinds(server):
    """Each one's name, and a function that makes its calls and returns how they ended."""

    def rpc(count, metadata=AUTHORIZED, **fields):
        data = pb.GenerateRequest(**fields).SerializeToString()
        call = server.channel.unary_unary(rough.GENERATE).future
        return lambda: ended([call(data, PATIENCE, metadata) for _ in range(count)])

    def http(count, data):
        return lambda: {rough.exchange(server, data)[0] or "closed" for _ in range(count)}

    def ended(calls):
        return {call.code().name for call in calls}

    def held(block):
        def hold():
            with block():
                time.sleep(2)
            return {"left"}

        return hold

    bomb, tool = rough.empty_messages(8_000_000), rough.deep_tool(180)
    cut = {"max_new_tokens": 1, "keep_last_prompt_tokens": 8}
    cut_http = {"max_tokens": 1, "truncate_prompt_tokens": 8}
    wordy = {"messages": HELLO, "max_tokens": 8000, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    return {
        "no other caller": lambda: time.sleep(3) or {"none"},
        "gRPC keyless: 8 of 8M messages, gzipped": lambda: ended(rough.compressed(server, bomb, ())),
        "gRPC keyless: 500 at once": rpc(500, (), prompt="a"),
        "gRPC oversized: 8 of 8M messages, gzipped": lambda: ended(
            rough.compressed(server, bomb, AUTHORIZED)
        ),
        "gRPC oversized: 8 health checks of 16 MB, gzipped": lambda: ended(
            rough.compressed(server, bomb, (), method=rough.CHECK)
        ),
        "gRPC oversized: 8 of 17 MiB": rpc(8, prompt="a" * (17 << 20)),
        "gRPC oversized: 8 prompts of 8 MB": rpc(8, prompt="a" * 8_000_000),
        "gRPC oversized: 8 of 4M ids": rpc(8, tokens={"ids": [1] * 4_000_000}, **cut),
        "gRPC oversized: 4 tools nested 180 deep": rpc(4, chat={"messages": HELLO, "tools": [tool]}),
        "gRPC oversized: 8 Tokenize calls of 1 MB": lambda: ended(rough.tokenize(server, rough.MEGABYTE, 8)),
        "gRPC slow: 200 that send no request": held(lambda: rough.unsent_requests(server, 200)),
        "gRPC unread: 8 streams of 21,000 logprobs": held(lambda: rough.unread_streams(server, 8)),
        "HTTP keyless: 8 bodies of 16 MB": http(8, rough.request(TEXT, {"prompt": "a" * 16_000_000}, key="")),
        "HTTP keyless: 10,000 pipelined": http(8, (HEALTHZ + b"\r\n") * 10_000),
        "HTTP oversized: a header of 100 MB": http(4, HEALTHZ + b"X: " + b"a" * 100_000_000),
        "HTTP oversized: 8M headers": http(4, HEALTHZ + b"X: a\r\n" * 8_000_000),
        "HTTP oversized: 8 prompts of 16 MB": http(8, rough.request(TEXT, {"prompt": "a" * 16_000_000})),
        "HTTP oversized: 4 of 5M lists": http(4, rough.request(TEXT, {"prompt": [[]] * 5_000_000})),
        "HTTP oversized: 4 of 1M ids": http(4, rough.request(TEXT, {"prompt": [1] * 999_000, **cut_http})),
        "HTTP oversized: 1 MB with n of 16": http(
            2, rough.request(TEXT, {"prompt": rough.MEGABYTE, "n": 16, **cut_http})
        ),
        "HTTP oversized: an answer of 168,000 logprobs": http(1, rough.request(CHAT, wordy)),
        "HTTP slow: a body in 1M chunks": http(
            1, rough.head(TEXT, None) + b"1\r\n \r\n" * 10**6 + b"0\r\n\r\n"
        ),
        "HTTP slow: 900 unfinished requests": held(lambda: rough.left_open(server, HEALTHZ, 900)),
        "HTTP unread: 8 answers of 21,000 logprobs": held(
            lambda: rough.left_open(server, rough.request(TEXT, rough.ECHOED), 8, window=4096)
        ),
    }


def listen(target, parent):
    """Streams from one word of the parent's to the next, and sends it the gaps between messages."""
    stub = Connection(target).inference
    request = pb.GenerateRequest(prompt="a", stopping={"ignore_eos": True})
    while parent.recv():
        gaps, told = [], False
        while not parent.poll():
            times, stream = [], stub.GenerateStream(request, PATIENCE, AUTHORIZED)
            for _ in stream:
                times.append(time.monotonic())
                if not told:
                    parent.send(told := True)
                if parent.poll():
                    stream.cancel()
                    break
            gaps += [after - before for before, after in pairwise(times)]
        parent.recv()
        parent.send(gaps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="runs only the rows whose names have one of these")
    words, worst = parser.parse_args().words or [""], 0
    with (
        tempfile.TemporaryDirectory() as folder,
        serve_watched(
            model.save(Path(folder), context=8192),
            *("--device", "cpu", "--kv-slots", 32768, "--step-tokens", 256),
            env={"OMP_NUM_THREADS": "1"},
        ) as server,
    ):
        processes = multiprocessing.get_context("spawn")
        listener, theirs = processes.Pipe()
        processes.Process(target=listen, args=(server.target, theirs), daemon=True).start()
        os.nice(19)  # Real callers do not pack their messages on the server's cores.
        print("| Calls | End as | Median gap, ms | Longest gap, ms |\n|---|---|---|---|")
        for name, make_calls in kinds(server).items():
            if any(word in name for word in words):
                listener.send(True)
                listener.recv()
                endings = ", ".join(sorted(map(str, make_calls())))
                time.sleep(0.3)  # Freeing what they held can stall it too.
                listener.send(True)
                gaps = [1000 * gap for gap in listener.recv()]
                worst = max(worst, *gaps)
                print(f"| {name} | {endings} | {median(gaps):.1f} | {max(gaps):.0f} |", flush=True)
                server.wait_until_idle()
        listener.send(False)
    print(f"The longest gap is {worst:.0f} ms; the limit is {LIMIT_MS}")
    sys.exit(worst > LIMIT_MS)


if __name__ == "__main__":
    main()
