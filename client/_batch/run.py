"""One run of a batch: check the input, resume the output, send what is left."""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from .._endpoint import Endpoint
from .._errors import CommandError
from .requests import Requests
from .results import Results, open_results
from .sender import Sender


def run(
    file: Path, output: Path, endpoint: Endpoint, concurrency: int, timeout: float | None, wait: float
) -> int:
    """Returns how many of the output's lines are failures."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    try:
        sender = Sender(endpoint, timeout, wait, console.print)
        with closing(Requests()) as requests:
            requests.read(file)
            with open_results(output, requests) as results:
                try:
                    if results.count < requests.total:
                        asyncio.run(_send_all(requests, results, sender, concurrency, console))
                finally:
                    done = f"{results.count:,} of {requests.total:,} requests"
                    console.print(
                        f"{output} has the results of {done}, and {results.failed:,} of those failed."
                    )
    except OSError as error:
        raise CommandError(str(error)) from None
    except sqlite3.Error as error:
        raise CommandError(f"cannot keep a temporary copy of {file} ({error}): set TMPDIR") from None
    return results.failed


async def _send_all(
    requests: Requests, results: Results, sender: Sender, concurrency: int, console: Console
) -> None:
    await sender.check_models(requests.models)
    unanswered = requests.unanswered()
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[failed]} failed"),
    )
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    bar = progress.add_task("", total=requests.total, completed=results.count, failed=results.failed)

    async def work() -> None:
        async with sender.connection() as http:
            for request in unanswered:
                results.add(request, await sender.send(http, request))
                progress.update(bar, completed=results.count, failed=results.failed)

    try:
        with progress:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(concurrency, requests.total - results.count)):
                    workers.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
