"""A well-behaved caller, who streams one greedy answer again and again while the others are rough."""

import random
import threading
import time
from collections import Counter

import grpc
from slotline.v1 import inference_pb2 as pb

from tests.serving import PATIENCE, joined
from tests.soak.model import VOCAB
from tests.watched import AUTHORIZED

_LEAD = 0.03  # of each token over the next best, in logprob. Batching moves one by about 0.00001.
_PAUSE_SECONDS = 0.05


class QuietStream:
    """Make it while the server is idle. It runs inside its block, and counts its `endings`."""

    def __init__(self, server):
        self.endings = Counter()
        self._server = server
        self._request, self._alone = self._choose()
        self._over = threading.Event()

    def __enter__(self):
        self._over.clear()
        self._thread = threading.Thread(target=self._repeat)
        self._thread.start()

    def __exit__(self, *_):
        self._over.set()
        self._thread.join()

    def _choose(self):
        """A prompt whose answer is varied, and has no tie that rounding could decide."""
        for seed in range(1000):
            ids = random.Random(seed).choices(range(VOCAB), k=40)
            request = pb.GenerateRequest(
                tokens={"ids": ids}, max_new_tokens=16, stopping={"ignore_eos": True}
            )
            request.output.top_logprobs = 2
            alone = self._stream(request)
            leads = [entry.top[0].logprob - entry.top[1].logprob for entry in alone.logprobs]
            if min(leads) > _LEAD and len(set(alone.token_ids)) > 8:
                request.ClearField("output")
                return request, alone
        raise AssertionError("this model has no answer to compare")

    def _repeat(self):
        while not self._over.wait(_PAUSE_SECONDS):
            self._request.cache_salt = str(time.monotonic()) if self.endings.total() % 2 else ""
            try:
                answer = self._stream(self._request)
                same = (answer.token_ids, answer.text) == (self._alone.token_ids, self._alone.text)
                self.endings["same" if same else "other tokens than alone"] += 1
            except grpc.RpcError as error:
                self.endings[error.code().name] += 1

    def _stream(self, request):
        return joined(self._server.inference.GenerateStream(request, PATIENCE, AUTHORIZED))
