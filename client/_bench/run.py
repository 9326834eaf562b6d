"""`slotline bench`: builds the workloads, warms the server up, then measures each in turn."""

import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from random import Random

from slotline.v1.inference_pb2 import GenerateRequest, ModelInfo

from .._clients import Client
from .._endpoint import Endpoint
from .._errors import CommandError
from .._flags import Common
from .._health import require_serving
from .._messages import generate_request
from .files import read_requests
from .fleet import Fleet
from .report import Figures, figures, print_table
from .workloads import SHAPES, Workload, built_in, random_ids

_FILE_CONCURRENCY = 64
_WARM_UP_TOKENS = 16
_PROBE_PROMPT_TOKENS, _PROBE_NEW_TOKENS = 32, 256


@dataclass(frozen=True)
class Plan:
    """The flags of `slotline bench`."""

    concurrency: int | None
    rate: float | None
    requests: int | None
    max_new_tokens: int | None
    temperature: float
    top_p: float | None
    seed: int | None
    abort_every: float | None
    processes: int | None
    wait: float


def run(common: Common, names: list[str], plan: Plan) -> None:
    for name in names:
        if name not in SHAPES and not Path(name).exists():
            raise CommandError(f"{name!r} is neither a file nor one of {', '.join(SHAPES)}")
    model = require_serving(common, plan.wait).model
    results: list[Figures] = []
    try:
        with common.connect() as client:
            for result in Bench(client, common, model, plan).measure(names):
                results.append(result)
                if common.json:
                    print(json.dumps(result), flush=True)
    finally:  # a failure does not lose the runs before it
        if results and not common.json:
            print_table(results)


class Bench:
    def __init__(self, client: Client, common: Common, model: ModelInfo, plan: Plan) -> None:
        self._client, self._common, self._model, self._plan = client, common, model, plan
        self._files: dict[str, Workload] = {}

    def measure(self, names: list[str]) -> Iterator[Figures]:
        """Run number n has the seed plus n, so a workload that is named twice misses the cache twice."""
        plan = self._plan
        first_seed = Random().randrange(10**9) if plan.seed is None else plan.seed
        warm_ups = {
            name: _shortened(self._workload(name, f"warm-up {first_seed}")) for name in dict.fromkeys(names)
        }
        processes = plan.processes or min(8, max(1, (os.cpu_count() or 1) // 2))
        if not plan.rate:
            processes = min(processes, max(workload.concurrency for workload in warm_ups.values()))

        with Fleet(processes, Endpoint(**self._common.connection()), self._common.timeout) as fleet:
            for name, workload in warm_ups.items():
                with _stage(f"warming up {name}"):
                    fleet.start(workload.requests, workload.concurrency, None)
                    fleet.finished(None)
            for seed, name in enumerate(names, first_seed):
                workload = self._workload(name, str(seed))
                offsets = _arrivals(len(workload.requests), plan.rate, seed) if plan.rate else None
                with _stage(f"measuring {name}"):
                    fleet.start(workload.requests, workload.concurrency, offsets)
                    aborts = None if plan.abort_every is None else self._time_aborts(fleet, seed)
                    outcomes = fleet.outcomes()
                load = {"rate": plan.rate} if plan.rate else {"concurrency": workload.concurrency}
                yield {"workload": name, "model": self._model.name, "seed": seed, **load} | figures(
                    outcomes, aborts
                )

    def _workload(self, name: str, seed: str) -> Workload:
        plan = self._plan
        source = built_in(name, self._model.vocab_size, seed) if name in SHAPES else self._file(name)
        options = {
            "max_new_tokens": plan.max_new_tokens,
            "temperature": plan.temperature,
            "top_p": plan.top_p,
            "cache_salt": f"bench {seed}",  # a file's prompts are the same each run, yet must miss the cache
        }
        requests = [generate_request(request, options) for request in source.requests[: plan.requests]]
        for request in requests:
            request.ClearField("request_id")  # the sender makes one for each call
            request.stopping.ignore_eos = not request.HasField("constraint")  # the server refuses the pair
        longest = max(len(request.tokens.ids) + request.max_new_tokens for request in requests)
        if longest > (context := self._model.context_length):
            raise CommandError(f"{name} needs a context of {longest:,} tokens; the server's is {context:,}")
        return Workload(min(plan.concurrency or source.concurrency, len(requests)), requests)

    def _file(self, name: str) -> Workload:
        def tokenize(text: str, special: bool) -> Sequence[int]:
            return self._client.tokenize(
                text, add_special_tokens=special, timeout=self._common.timeout
            ).token_ids

        if name not in self._files:
            plan, context = self._plan, self._model.context_length
            requests = read_requests(Path(name), tokenize, context, plan.requests, plan.max_new_tokens)
            self._files[name] = Workload(_FILE_CONCURRENCY, requests)
        return self._files[name]

    def _time_aborts(self, fleet: Fleet, seed: int) -> list[float]:
        """Aborts one extra request after another at its first token. This process has no other work."""
        client, timeout, ids, seconds = self._client, self._common.timeout, Random(f"probe {seed}"), []
        length = min(_PROBE_NEW_TOKENS, self._model.context_length - _PROBE_PROMPT_TOKENS)
        while not fleet.finished(self._plan.abort_every):
            prompt = random_ids(ids, self._model.vocab_size, _PROBE_PROMPT_TOKENS)
            with client.stream(
                prompt, max_new_tokens=length, temperature=0, ignore_eos=True, timeout=timeout
            ) as probe:
                next(probe)
                if fleet.finished(0):  # an idle server would flatter the figure
                    break
                sent = time.perf_counter()
                if client.abort(probe.request_id, timeout=timeout).aborted:
                    seconds.append(time.perf_counter() - sent)
        return seconds


def _shortened(workload: Workload) -> Workload:
    """A warm-up: the same shapes of batch, with short answers."""
    requests: list[GenerateRequest] = workload.requests[: max(2, workload.concurrency)]
    for request in requests:
        request.max_new_tokens = min(request.max_new_tokens, _WARM_UP_TOKENS)
    return Workload(workload.concurrency, requests)


def _arrivals(count: int, rate: float, seed: int) -> list[float]:
    """A Poisson process, in seconds from its first arrival."""
    draw = Random(f"arrivals {seed}")
    return list(accumulate((draw.expovariate(rate) for _ in range(count - 1)), initial=0.0))


@contextmanager
def _stage(doing: str) -> Iterator[None]:
    if sys.stderr.isatty():
        print(f"{doing}...", file=sys.stderr)
    try:
        yield
    except CommandError as error:
        raise CommandError(f"{doing}: {error}") from None
