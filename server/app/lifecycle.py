"""A server's life: listen, load, serve, drain, stop."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from ..errors import CallError, StartupError
from ..generation.generator import Generator, State
from ..rpc.listener import Listener
from ..security import KeyFile, Security
from .failures import explained
from .loading import load
from .settings import Settings
from .watchdog import Watchdog

if TYPE_CHECKING:
    from ..engine.engine import Engine
    from ..parallel.group import Ranks

log = logging.getLogger(__name__)

_QUIET_SECONDS = 1.0
_LINGER_SECONDS = 5.0


class Server:
    """Create it on the event loop that runs it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.generator = Generator(settings.name, settings.max_waiting)
        self.address = ""  # once it listens
        self.http_address = ""
        self.engine: Engine | None = None  # once it is loaded
        self._ranks: Ranks | None = None
        self._closers: list[Callable[[], Awaitable[None]]] = []  # of the listeners that have started
        self._watching: asyncio.Task[None] | None = None
        self._following_keys: asyncio.Task[None] | None = None
        self._stopping = asyncio.Event()
        self._hurrying = asyncio.Event()
        self.generator.watchers.append(self._on_state)

    def stop(self) -> None:
        """The first call drains. A second ends the live calls at once."""
        (self._hurrying if self._stopping.is_set() else self._stopping).set()

    def drain(self) -> None:
        self._stopping.set()

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Returns once it has been stopped, or its generator has failed. Raises StartupError."""
        try:
            with explained():
                await self._listen()
                started = await _unless(self._stopping, self._start_engine())
            if started:
                on_ready()
                await self._stopping.wait()
            await self._drain()
        finally:
            for task in (self._watching, self._following_keys):
                if task is not None:
                    task.cancel()
            self.generator.end_calls()
            await asyncio.gather(*(close() for close in self._closers))
            await self.generator.telemetry.stop()
            # A failed engine's thread may be stuck on the device, and would never be joined.
            if self.engine is not None and self.generator.state is not State.FAILED:
                await asyncio.to_thread(self.engine.stop)
                if self._ranks is not None:
                    await asyncio.to_thread(self._ranks.dismiss)

    async def _listen(self) -> None:
        settings, generator = self.settings, self.generator
        if settings.tls is not None:
            settings.tls.context()  # to check its files
        key_file = KeyFile(settings.api_key_file) if settings.api_key_file else None
        keys = key_file.first_keys if key_file else None
        security = Security(settings.tls, keys, settings.caller_header, settings.cors_origins)
        if key_file is not None:
            self._following_keys = asyncio.create_task(key_file.follow(security.replace_keys))
        scheme = settings.http and ("https" if settings.tls else "http")
        await generator.telemetry.start(generator.levels, scheme, settings.log_format)
        if settings.http is not None:
            from ..rest.listener import HttpListener  # FastAPI takes half a second

            http = HttpListener(generator, security)
            self.http_address = await http.start(settings.http)
            self._closers.append(http.stop)
            log.info("HTTP on %s", self.http_address)
        listener = Listener(generator, security)
        self.address = await listener.start(settings.listen)
        self._closers.append(listener.stop)
        log.info("Listening on %s, and loading %s", self.address, settings.model)

    async def _start_engine(self) -> None:
        engine, model, self._ranks = await load(self.settings, self.generator.fail)
        self.engine, watchdog = engine, Watchdog()
        self._watching = asyncio.create_task(watchdog.watch(lambda: engine.busy_since, self.generator.fail))
        try:
            watchdog.calibrate(await self.generator.attach(engine, model), engine.info.step_tokens)
        except CallError as error:
            cause = self.generator.detail if self.generator.state is State.FAILED else error
            raise StartupError(f"The model loaded, but cannot generate: {cause}") from error

    async def _drain(self) -> None:
        if self.generator.state is State.FAILED:
            return
        seconds = self.settings.drain_seconds
        log.info("Stopping. Live calls have %g s to finish; a second signal ends them now", seconds)
        self.generator.refuse_calls()
        deadline = time.monotonic() + seconds
        if await _unless(self._hurrying, self.generator.ledger.idle(), seconds):
            await _unless(self._hurrying, self._quiet(), min(_LINGER_SECONDS, deadline - time.monotonic()))
        else:
            log.warning("Ending the calls that are still live")

    async def _quiet(self) -> None:
        """Returns once callers have moved on.

        A call that grpc has received and not yet handed over when it stops gets CANCELLED, which unlike
        UNAVAILABLE nobody retries.
        """
        while (left := self.generator.last_arrival + _QUIET_SECONDS - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(left)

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
