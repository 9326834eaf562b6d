"""The scheduler thread: it reads the inbox, keeps the device one step ahead, and reports."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from .options import EngineInfo
from .request import Report, Request
from .runner.runner import Launch, Runner
from .scheduler.scheduler import Scheduler
from .scheduler.step import Step
from .slack import Slack

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.0002  # how often a thread that is listening to its inbox looks at the device


class Engine:
    """`submit`, `abort` and `stop` may be called from any thread. All else belongs to the scheduler's."""

    def __init__(self, info: EngineInfo, scheduler: Scheduler, runner: Runner[Any]) -> None:
        self.info = info
        # When the thread last made progress or left idleness, by time.monotonic(); None while it is idle.
        self.busy_since: float | None = None
        self.working = False  # as against waiting, for the device or for requests
        self._slack = Slack()
        self._scheduler = scheduler
        self._runner = runner
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._stopping = False
        self._steps: deque[Step] = deque()  # planned and not yet committed, oldest first
        self._launches: deque[Launch] = deque()  # of those steps that have been launched in full
        runner.while_computing(self._between_layers)

    def start(self, deliver: Callable[[Report], None]) -> None:
        self._deliver = deliver
        # A daemon, so that a hung device cannot keep the process from exiting.
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> None:
        self._inbox.put(partial(self._scheduler.submit, request))

    def abort(self, request: Request) -> None:
        self._inbox.put(partial(self._scheduler.abort, request))

    def stop(self, timeout: float = 5.0) -> None:
        self._inbox.put(None)
        self._thread.join(timeout)

    def _run(self) -> None:
        try:
            with self._runner.thread_context():
                while not self._stopping:
                    if self._scheduler.idle and not self._steps:
                        with self._waiting("idle"):
                            self.busy_since = None
                            self._read_inbox(timeout=None)
                    else:
                        self._delay_planning()
                        self._read_inbox(timeout=0)
                    self.busy_since = time.monotonic()
                    with self._runner.phase("step"):
                        self._step()
            self._scheduler.fail_all("the server is shutting down")
            self._report()
        except Exception as error:
            log.exception("The engine cannot go on")
            self._deliver(Report(fatal=_describe(error)))
        self.busy_since = None

    def _delay_planning(self) -> None:
        """Plans late, so that a request that arrives during a step joins the next, and not the one after."""
        if not self._launches or self._scheduler.has_waiting or not (seconds := self._slack.affordable()):
            return
        with self._waiting("slack"):
            began = time.monotonic()
            while not self._scheduler.has_waiting and (left := began + seconds - time.monotonic()) > 0:
                self._read_inbox(left)
            self._slack.spend(time.monotonic() - began)

    def _step(self) -> None:
        with self._runner.phase("plan"):
            step = self._scheduler.plan()
        if step is None:
            self._finish_until(0)
            return
        self._steps.append(step)
        if not self._runner.asynchronous:
            self._report()
        try:
            launch = self._runner.forward(step)
        except Exception as error:
            self._finish_until(0)  # the step ahead of it is sound
            self._recover(error)
            return
        if launch.constrained:  # its masks follow from the tokens of the step ahead
            self._finish_until(0)
            if not self._steps:  # that step failed, and took this one with it
                return
        try:
            self._runner.sample(launch)
        except Exception as error:
            self._finish_until(0)
            self._recover(error)
            return
        self._launches.append(launch)
        self._finish_until(1 if self._runner.asynchronous and not step.serial else 0)

    def _finish_until(self, left: int) -> None:
        while len(self._launches) > left:
            try:
                if self._runner.asynchronous:
                    self._wait_for(self._launches[0])
                result = self._runner.read(self._launches.popleft())
            except Exception as error:
                self._recover(error)
                return
            with self._runner.phase("commit"):
                self._steps.popleft()
                self._scheduler.commit(result)

    def _wait_for(self, launch: Launch) -> None:
        late, began = True, time.monotonic()
        with self._waiting("wait"):
            if self._steps[0].serial:  # It is short, and the device is idle until this thread wakes.
                late = False
                launch.wait()
            while not launch.done():
                late = False
                self._read_inbox(_POLL_SECONDS)
        self._slack.record(late, waited=time.monotonic() - began)

    @contextmanager
    def _waiting(self, phase: str) -> Iterator[None]:
        """It reports first. The loop then works alone, and not in turns with this thread."""
        self.working = False
        self._report()
        with self._runner.phase(phase):
            yield
        self.working = True

    def _recover(self, error: Exception) -> None:
        log.error("A step failed", exc_info=error)
        self._runner.recover(error)
        self._scheduler.fail(self._steps, _describe(error))
        self._steps.clear()
        self._launches.clear()
        self._report()

    def _between_layers(self) -> None:
        self.busy_since = time.monotonic()
        self._read_inbox(timeout=0)

    def _read_inbox(self, timeout: float | None) -> None:
        try:
            messages = [self._inbox.get(timeout=timeout)]
        except Empty:
            return
        # Only what is there now, so that a flood of messages cannot starve the device.
        messages += [self._inbox.get() for _ in range(self._inbox.qsize())]
        for message in messages:
            if message is None:
                self._stopping = True
            else:
                message()
        if self._scheduler.has_endings:  # an Abort is waiting for this
            self._report()

    def _report(self) -> None:
        self._deliver(self._scheduler.take_report())


def _describe(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
