"""The figures of a run, and their table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from .sender import Outcome, Trace

Figures = dict[str, Any]

_PERCENTILES = (50, 90, 99)
_TOTALS = {
    "requests": "requests",
    "concurrency": "concurrency",
    "rate": "offered requests/s",
    "wall_s": "seconds",
    "output_tok_s": "output tokens/s",
    "requests_s": "requests/s",
    "prompt_tokens": "prompt tokens",
    "cached_prompt_tokens": "  from the cache",
    "output_tokens": "output tokens",
    "draft_tokens": "draft tokens",
    "accepted_draft_tokens": "  accepted",
    "messages": "messages",
    "preemptions": "preemptions",
}
_LATENCIES = {
    "ttft": "first token",
    "tpot": "per output token",
    "free_tpot": "  with no constraint",
    "gap": "between messages",
    "abort": "Abort",
}
_FOOTER = {"aborts": "aborts timed", "client_cpu_share": "busiest sender's cores", "seed": "seed"}


def figures(outcomes: list[Outcome], aborts: list[float] | None) -> Figures:
    traces = [trace for outcome in outcomes for trace in outcome.traces]
    wall = max(trace.ended for trace in traces) - min(trace.sent for trace in traces)
    output_tokens = sum(trace.output_tokens for trace in traces)
    result: Figures = {
        "requests": len(traces),
        "wall_s": wall,
        "output_tok_s": output_tokens / wall,
        "requests_s": len(traces) / wall,
        "prompt_tokens": sum(trace.prompt_tokens for trace in traces),
        "cached_prompt_tokens": sum(trace.cached_tokens for trace in traces),
        "output_tokens": output_tokens,
        "messages": sum(len(trace.arrivals) for trace in traces),
        "preemptions": sum(trace.preemptions for trace in traces),
        **_percentiles("ttft", [trace.arrivals[0] - trace.sent for trace in traces]),
        **_percentiles("tpot", _per_token(traces)),
        **_percentiles("gap", np.concatenate([np.diff(trace.arrivals) for trace in traces]).tolist()),
        "client_cpu_share": max(outcome.cpu_seconds for outcome in outcomes) / wall,
    }
    if any(trace.constrained for trace in traces):
        result |= _percentiles("free_tpot", _per_token([trace for trace in traces if not trace.constrained]))
    if drafted := sum(trace.draft_tokens for trace in traces):
        accepted = sum(trace.accepted_draft_tokens for trace in traces)
        result |= {"draft_tokens": drafted, "accepted_draft_tokens": accepted}
    if aborts is not None:
        result |= {"aborts": len(aborts), **_percentiles("abort", aborts)}
    return {key: value and round(value, 3) for key, value in result.items()}


def _per_token(traces: list[Trace]) -> list[float]:
    return [(t.arrivals[-1] - t.arrivals[0]) / (t.output_tokens - 1) for t in traces if t.output_tokens > 1]


def _percentiles(name: str, seconds: Sequence[float]) -> dict[str, float | None]:
    values = (1e3 * np.percentile(seconds, _PERCENTILES)).tolist() if seconds else [None] * len(_PERCENTILES)
    return {f"{name}_p{rank}_ms": value for rank, value in zip(_PERCENTILES, values, strict=True)}


def print_table(runs: list[Figures]) -> None:
    """One column a run."""
    latencies = {
        f"{name}_p{rank}_ms": f"{label}, p{rank} ms"
        for name, label in _LATENCIES.items()
        for rank in _PERCENTILES
    }
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False)
    for run in runs:
        table.add_column(run["workload"], justify="right", overflow="fold")
    for key, label in (_TOTALS | latencies | _FOOTER).items():
        if any(run.get(key) is not None for run in runs):
            table.add_row(label, *(_cell(key, run.get(key)) for run in runs))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000  # a file has no edge to fold at
    console.print(table)


def _cell(key: str, value: float | None) -> str:
    if value is None:
        return "-"
    if key == "seed":
        return str(value)
    return f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"
