"""A server's life: listen, load, serve, drain, stop."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from .errors import StartupError
from .generation.errors import CallError
from .generation.generator import Generator, State
from .loading import load
from .rpc.listener import Listener
from .settings import Settings

if TYPE_CHECKING:
    from .engine.engine import Engine

log = logging.getLogger(__name__)


class Server:
    """Create it on the event loop that runs it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.generator = Generator(settings.name)
        self.address = ""  # once it listens
        self.engine: Engine | None = None  # once it is loaded
        self._stopping = asyncio.Event()
        self._hurrying = asyncio.Event()
        self.generator.watchers.append(self._on_state)

    def stop(self) -> None:
        """The first call drains. A second ends the live calls at once."""
        (self._hurrying if self._stopping.is_set() else self._stopping).set()

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Returns once it has been stopped, or its generator has failed. Raises StartupError."""
        listener = Listener(self.generator)
        self.address = await listener.start(self.settings.listen)
        log.info("Listening on %s, and loading %s", self.address, self.settings.model)
        try:
            if await _unless(self._stopping, self._start_engine()):
                on_ready()
                await self._stopping.wait()
            await self._drain()
        finally:
            self.generator.end_calls()
            await listener.stop()
            # A failed engine's thread may be stuck on the device, and would never be joined.
            if self.engine is not None and self.generator.state is not State.FAILED:
                await asyncio.to_thread(self.engine.stop)

    async def _start_engine(self) -> None:
        self.engine, model = await load(self.settings)
        try:
            await self.generator.attach(self.engine, model)
        except CallError as error:
            cause = self.generator.detail if self.generator.state is State.FAILED else error
            raise StartupError(f"The model loaded, but cannot generate: {cause}") from error

    async def _drain(self) -> None:
        if self.generator.state is State.FAILED:
            return
        seconds = self.settings.drain_seconds
        log.info("Stopping. Live calls have %g s to finish; a second signal ends them now", seconds)
        self.generator.refuse_calls()
        if not await _unless(self._hurrying, self.generator.idle(), seconds):
            log.warning("Ending the calls that are still live")

    def _on_state(self, state: State) -> None:
        if state is State.FAILED:
            self._stopping.set()
            self._hurrying.set()


async def _unless(event: asyncio.Event, work: Awaitable[None], seconds: float | None = None) -> bool:
    """Does the work, unless the event or the time limit comes first. Returns whether it was done."""
    task, interruption = asyncio.ensure_future(work), asyncio.ensure_future(event.wait())
    done, pending = await asyncio.wait((task, interruption), timeout=seconds, return_when="FIRST_COMPLETED")
    for loser in pending:
        loser.cancel()
    if task in done:
        task.result()
    return task in done
