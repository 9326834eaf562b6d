"""What ranks say to each other: facts while they start, then steps and tensors."""

import logging
import socket
import time
from collections.abc import Callable
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from ..errors import StartupError
from . import heartbeat

log = logging.getLogger(__name__)

JOIN_SECONDS = 300
_REMINDER_SECONDS = 10
# An idle follower waits for its next step without limit. Dead ranks are the heartbeat's to find, and hung
# steps the watchdog's.
_FOREVER = timedelta(days=3650)


class Ranks:
    """Creating it waits for the others. A process can do that only once."""

    def __init__(
        self, store: dist.Store, rank: int, count: int, device: torch.device, on_loss: Callable[[str], None]
    ) -> None:
        self.rank, self.count, self.device = rank, count, device
        self._store = store
        on_gpu = device.type == "cuda"
        place = str(torch.cuda.get_device_properties(device).uuid) if on_gpu else socket.gethostname()
        places = self.exchange("join", f"{device.type} {place}", JOIN_SECONDS)
        if len({place.split()[0] for place in places}) > 1:
            raise StartupError("Some ranks chose a GPU and some a CPU. Give them all the same --device.")
        self.sharers = places.count(places[rank])  # of this device, and so of its memory
        # NCCL refuses two ranks on one GPU. gloo goes through the host, which no CUDA graph can hold.
        self.capturable = on_gpu and len(set(places)) == count
        if on_gpu and not self.capturable:
            log.warning("Ranks share a GPU, so they use gloo and no CUDA graphs, which is slow")

        dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=heartbeat.PATIENCE)
        self._heartbeat = heartbeat.Heartbeat(rank, count, on_loss)
        self._steps = dist.new_group(backend="gloo", timeout=_FOREVER)
        self._tensors = dist.new_group(backend="nccl" if self.capturable else "gloo", timeout=_FOREVER)
        self.exchange("connect")
        self.all_reduce(
            torch.zeros(1, device=device)
        )  # NCCL connects on first use, which a capture does not allow

    def exchange(self, action: str, value: str = "", seconds: float = float("inf")) -> list[str]:
        """Returns every rank's value. The log says who has yet to do `action`, which is used only once."""
        keys = [f"{action}/{rank}" for rank in range(self.count)]
        self._store.set(keys[self.rank], value)
        began, reminders = time.monotonic(), 1
        while late := [str(rank) for rank, key in enumerate(keys) if not self._store.check([key])]:
            waited = time.monotonic() - began
            if waited > seconds:
                raise StartupError(
                    f"Rank {', '.join(late)} did not {action} within {seconds:g} s. Check that every rank "
                    "was started, and that their machines can reach each other."
                )
            if waited > reminders * _REMINDER_SECONDS:
                log.info("Waiting for rank %s to %s (%.0f s)", ", ".join(late), action, waited)
                reminders += 1
            time.sleep(0.02)
        return [self._store.get(key).decode() for key in keys]

    def smallest(self, action: str, *values: int) -> list[int]:
        by_rank = [map(int, text.split()) for text in self.exchange(action, " ".join(map(str, values)))]
        return [min(column) for column in zip(*by_rank, strict=True)]

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums in place. Every rank gets the very same values."""
        if not self._only_compiling():
            dist.all_reduce(x, group=self._tensors)
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        """The leader's values, in place."""
        if not self._only_compiling():
            dist.broadcast(x, 0, group=self._tensors)
        return x

    def send(self, words: NDArray[np.int32]) -> None:
        """From the leader to each follower's `receive`."""
        for message in (torch.tensor([len(words)]), torch.from_numpy(words)):
            for sending in [dist.isend(message, rank, self._steps) for rank in range(1, self.count)]:
                assert sending is not None
                sending.wait()

    def receive(self) -> NDArray[np.int32]:
        length = torch.tensor([0])
        dist.recv(length, 0, self._steps)
        words = torch.empty(int(length), dtype=torch.int32)
        dist.recv(words, 0, self._steps)
        return words.numpy()

    def dismiss(self) -> None:
        """Lets the followers exit as having succeeded."""
        self._heartbeat.dismiss()

    def _only_compiling(self) -> bool:
        """Without NCCL, graphs are still captured to find the kernels, but never replayed."""
        return self.device.type == "cuda" and not self.capturable and torch.cuda.is_current_stream_capturing()
