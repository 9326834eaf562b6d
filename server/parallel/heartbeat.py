"""Notices a rank that has died, frozen or been cut off, whatever the others are doing.

The leader calls each follower once a second, on the default process group, from threads that do nothing else.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

PATIENCE = timedelta(seconds=60)
_PAUSE_SECONDS = 1.0
_PARTING_SECONDS = 5.0


class Heartbeat:
    def __init__(self, rank: int, count: int, on_loss: Callable[[str], None]) -> None:
        self._on_loss = on_loss
        self._dismissed = threading.Event()
        self._threads = [
            threading.Thread(target=self._watch, args=(peer,), name="heartbeat", daemon=True)
            for peer in (range(1, count) if rank == 0 else [0])
        ]
        for thread in self._threads:
            thread.start()

    def dismiss(self) -> None:
        self._dismissed.set()
        for thread in self._threads:
            thread.join(_PARTING_SECONDS)

    def _watch(self, peer: int) -> None:
        try:
            if peer == 0:
                _answer()
            else:
                self._call(peer)
        except RuntimeError:
            self._on_loss(f"rank {peer} has exited or stopped answering")

    def _call(self, follower: int) -> None:
        while not self._dismissed.wait(_PAUSE_SECONDS):
            _exchange(follower, dismissed=False)
        with suppress(RuntimeError):  # it exits in place of an answer
            _exchange(follower, dismissed=True)


def _exchange(follower: int, dismissed: bool) -> None:
    word = torch.tensor([int(dismissed)])
    dist.send(word, follower)
    dist.recv(word, follower)


def _answer() -> None:
    dismissed = torch.tensor([0])
    while True:
        dist.recv(dismissed, 0)
        if dismissed:
            os._exit(0)  # the main thread is waiting for a step, and cannot be interrupted
        dist.send(dismissed, 0)
